# GLM-4.5V with the whole text decoder trained. Add --data-path and --save.
load: zai-org/GLM-4.5V
freeze_vision_encoder: true
freeze_projector: true
recompute: true
epochs: 1
global_batch_size: 128
seq_length: 4096  # and so --micro-batch-tokens: shorter samples are packed up to it
lr_schedule: cosine
warmup_ratio: 0.1
