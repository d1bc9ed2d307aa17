# The published settings for SQuAD 1.1. Add --data-path, --eval-data-path and --mention-candidates.
load: studio-ousia/luke-large
epochs: 2
global_batch_size: 48
lr: 1.5e-5
lr_schedule: linear
warmup_ratio: 0.06
weight_decay: 0.01
adam_beta2: 0.98
adam_eps: 1e-6
bias_correction: false
clip_grad: 0
seq_length: 512
doc_stride: 128
n_best: 20
max_entities: 128
freeze_entity_table: true
negative: false
negative_ratio: 2  # not published: without it, a long passage would never teach where its answer is not
