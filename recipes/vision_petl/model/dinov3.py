"""transformers has no classifier for DINOv3. These add a head, and keep the names of the backbone's weights."""

from typing import Any

import torch
from torch import nn
from transformers import DINOv3ConvNextModel, DINOv3ViTModel
from transformers.modeling_outputs import ImageClassifierOutput


class DINOv3ViTForImageClassification(DINOv3ViTModel):
    def __init__(self, config: Any) -> None:
        # Pretraining moves the patches' positions at random, which would make a loss depend on its micro-batch.
        config.pos_embed_shift = config.pos_embed_jitter = config.pos_embed_rescale = None
        super().__init__(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return ImageClassifierOutput(logits=self.classifier(super().forward(pixel_values).pooler_output))


class DINOv3ConvNextForImageClassification(DINOv3ConvNextModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.classifier = nn.Linear(config.hidden_sizes[-1], config.num_labels)

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return ImageClassifierOutput(logits=self.classifier(super().forward(pixel_values).pooler_output))


CLASSIFIERS: dict[str, Any] = {
    "dinov3_vit": DINOv3ViTForImageClassification,
    "dinov3_convnext": DINOv3ConvNextForImageClassification,
}
