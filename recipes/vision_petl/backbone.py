"""Loads transformers' classifier around a ViT or DINOv2, and names the places where tuners attach."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification, PreTrainedModel

from tunebook.core import InputError, first_few
from tunebook.core.model import set_attention
from tunebook.core.sources import read_config

# Where each architecture keeps its blocks, below the base model.
BLOCKS = {"vit": "layers", "dinov2": "encoder.layer"}
HEAD = "classifier."


@dataclass(frozen=True)
class Backbone:
    model: PreTrainedModel

    @property
    def blocks(self) -> list[Any]:
        """Each has `attention`, with `q_proj`, `k_proj`, `v_proj` and `o_proj`, and `mlp`."""
        return list(self.model.base_model.get_submodule(BLOCKS[self.model.config.model_type]))

    @property
    def width(self) -> int:
        return int(self.model.config.hidden_size)

    @property
    def embeddings(self) -> nn.Module:
        return self.model.base_model.get_submodule("embeddings")

    @property
    def final_norm(self) -> nn.Module:
        return self.model.base_model.get_submodule("layernorm")


def load_processor(folder: Path) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        raise InputError(f"{folder} has no image processor to give its normalisation; see --processor-path") from None


def own_classes(folder: Path) -> list[str] | None:
    """The classes of a checkpoint that is a classifier already."""
    config: Any = read_config(folder, *BLOCKS)
    if not any(name.endswith("ForImageClassification") for name in config.get("architectures") or ()):
        return None
    return [name for _, name in sorted(AutoConfig.from_pretrained(folder).id2label.items())]


def load_backbone(folder: Path, classes: list[str], attention: str) -> tuple[PreTrainedModel, list[str]]:
    """The classifier in fp32, and the backbone's weights that the checkpoint lacks.

    Its head starts at zero, unless the checkpoint has one for the very same classes.
    """
    keeps_head = own_classes(folder) == classes
    config = AutoConfig.from_pretrained(folder)
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: number for number, name in enumerate(classes)}
    set_attention(config, attention)

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would report the new head as a problem.
    try:
        model, report = AutoModelForImageClassification.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # On a GPU it would fetch code from the hub at step 1, and fail without a network.
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder}: its weights cannot be read ({error})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)

    if misfits := sorted(name for name, *_ in report["mismatched_keys"] if not name.startswith(HEAD)):
        raise InputError(f"{folder}: the shapes of {first_few(misfits)} differ from what its config asks for")
    if not keeps_head:
        nn.init.zeros_(model.classifier.weight)
        nn.init.zeros_(model.classifier.bias)
    return model, [name for name in report["missing_keys"] if keeps_head or not name.startswith(HEAD)]
