# An example of freeze_cfg: LoRA, except in the first block, and the last block's MLP trained in full.
load: facebook/dinov2-small
method: [lora]
freeze_cfg:
  freeze_part:
    backbone: [layer.0.]
  train_part:
    backbone: [layer.11.mlp.]
    head: [""]
