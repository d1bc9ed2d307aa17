# What runs with no arguments: the pretrained DINOv2-small, on generated shapes.
load: facebook/dinov2-small
epochs: 2
global_batch_size: 8
num_workers: 1
