# The dense GLM-4.6V-Flash (9B) with LoRA on attention and MLPs. Add --data-path and --save.
load: zai-org/GLM-4.6V-Flash
tiny_model: dense
freeze_vision_encoder: true
freeze_projector: true
lora_rank: 16
recompute: true
epochs: 1
global_batch_size: 16
seq_length: 4096  # and so --micro-batch-tokens: shorter samples are packed up to it
lr_schedule: cosine
warmup_ratio: 0.1
