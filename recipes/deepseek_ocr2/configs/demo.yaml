# What runs with no arguments: the tiny model, on generated digits.
load: tiny
freeze_part: [query_1024]  # the tiny model's views are too small to use it
train_iters: 800
global_batch_size: 8
lr: 7e-4
warmup_ratio: 0.05
max_new_tokens: 12
num_workers: 1
