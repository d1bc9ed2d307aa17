# What runs with no arguments: the tiny model, on generated passages.
load: tiny
train_iters: 700
global_batch_size: 32
eval_batch_size: 64
lr: 2e-3
dropout: 0
