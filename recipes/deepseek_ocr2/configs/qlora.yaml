# For a device of 6 GB: a 4-bit decoder, with LoRA on its attention, MLPs and routed experts. Add --data-path and --save.
load: deepseek-ai/DeepSeek-OCR-2
quantize: nf4
lora_rank: 16
recompute: true
epochs: 1
global_batch_size: 8
seq_length: 2048  # and so --micro-batch-tokens: shorter samples are packed up to it
lr_schedule: cosine
warmup_ratio: 0.1
