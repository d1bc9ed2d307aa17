# Everything but the SAM encoder trains. Add --data-path and --save.
load: deepseek-ai/DeepSeek-OCR-2
freeze_tokenizer: true
epochs: 1
global_batch_size: 8
seq_length: 4096  # and so --micro-batch-tokens: shorter samples are packed up to it
lr_schedule: cosine
warmup_ratio: 0.1
