# GLM-4.5V with LoRA on samples of many pages, for 8 devices of 64 GB. Add --data-path and --save.
# On 8 devices of 80 GB, --seq-length 131072 --cp-size 8 fits too.
load: zai-org/GLM-4.5V
freeze_vision_encoder: true
freeze_projector: true
lora_rank: 8
recompute: true
cp_size: 4
epochs: 1
global_batch_size: 4
seq_length: 32768
lr_schedule: cosine
warmup_ratio: 0.1
