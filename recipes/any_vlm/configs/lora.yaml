# LoRA on the decoder's attention, MLPs and any routed experts. Add --load, --data-path and --save.
lora_rank: 16
epochs: 3
global_batch_size: 2
lr_schedule: cosine
warmup_ratio: 0.1
