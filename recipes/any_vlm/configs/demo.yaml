# What runs with no arguments: the tiny model, on generated images.
load: tiny
train_iters: 120
global_batch_size: 16
lr: 2e-3
max_new_tokens: 12
num_workers: 1
