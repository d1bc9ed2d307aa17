# LoRA on the decoder's attention, MLPs and routed experts. Add --data-path and --save.
load: deepseek-ai/DeepSeek-OCR-2
lora_rank: 16
recompute: true
epochs: 1
global_batch_size: 8
seq_length: 4096  # and so --micro-batch-tokens: shorter samples are packed up to it
lr_schedule: cosine
warmup_ratio: 0.1
