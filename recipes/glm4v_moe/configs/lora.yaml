# GLM-4.5V with LoRA on attention, MLPs and routed experts. Add --data-path and --save.
load: zai-org/GLM-4.5V
freeze_vision_encoder: true
freeze_projector: true
lora_rank: 8
recompute: true
epochs: 1
global_batch_size: 32
seq_length: 4096  # and so --micro-batch-tokens: shorter samples are packed up to it
lr_schedule: cosine
warmup_ratio: 0.1
