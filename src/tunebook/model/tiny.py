"""Draws and saves the weights of a tiny model."""

from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from tunebook.core.seeds import seeded


@torch.no_grad()
def draw_tiny_weights(model: nn.Module) -> None:
    """Matrices at 1/sqrt(fan-in) and embeddings at 0.5. At the usual 0.02 the loss falls but images are ignored."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        with seeded("tiny", name):
            if isinstance(owner, nn.Embedding) or parameter.shape[0] == 1:
                parameter.normal_(std=0.5)
            elif parameter.ndim > 1:
                is_convolution = isinstance(owner, nn.Conv2d | nn.Conv3d)
                parameter.normal_(std=(parameter[0].numel() if is_convolution else parameter.shape[-1]) ** -0.5)


def save_tiny(model: PreTrainedModel, folder: Path, **options: bool) -> None:
    """`save_pretrained` writes nothing on a rank other than 0, and any rank may be the first to need the folder."""
    model.should_save_on_this_rank = lambda _: True
    model.save_pretrained(folder, **options)
