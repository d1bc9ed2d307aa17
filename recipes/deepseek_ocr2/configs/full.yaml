# Everything but the SAM encoder trains. Add --data-path and --save.
load: deepseek-ai/DeepSeek-OCR-2
freeze_tokenizer: true
epochs: 1
global_batch_size: 8
micro_batch_size: 1
seq_length: 4096
lr: 5e-6
lr_schedule: cosine
warmup_ratio: 0.1
