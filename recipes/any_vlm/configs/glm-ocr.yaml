# GLM-OCR with LoRA on its decoder. Add --data-path and --save. It has not run on the real weights.
load: zai-org/GLM-OCR
lora_rank: 16
lr: 1e-4
recompute: true
epochs: 3
global_batch_size: 8
lr_schedule: cosine
warmup_ratio: 0.1
