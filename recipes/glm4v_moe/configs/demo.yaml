# What runs with no arguments: the tiny model, on generated images.
load: tiny
freeze_vision_encoder: true
freeze_projector: true
train_iters: 400
global_batch_size: 16
lr: 2e-3
max_new_tokens: 24
num_workers: 1
