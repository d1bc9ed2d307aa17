# VTAB-1k's usual protocol. Add --method, and --data-path with a task's folder.
load: google/vit-base-patch16-224-in21k
epochs: 100
global_batch_size: 64
augment: false
eval_each_epoch: false
