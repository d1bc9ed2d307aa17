"""--image-size in the model: a transformer's learned positions are interpolated to the new grid of patches."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

from tunebook import InputError

INTERPOLATE = "interpolate_pos_encoding"
# Below the classifier, where the positions can be stored at their new size.
TABLES = {
    "vit": "vit.embeddings.position_embeddings",
    "clip": "vision_model.embeddings.position_embedding.weight",
    "siglip": "vision_model.embeddings.position_embedding.weight",
}


def patch_size(config: Any) -> int | None:
    size = getattr(getattr(config, "vision_config", config), "patch_size", None)
    return size if isinstance(size, int) else None


def prepare_config(config: Any, image_size: int | None) -> None:
    if image_size and getattr(config, "pretrained_cfg", {}).get("fixed_input_size"):
        config.model_args = (config.model_args or {}) | {"dynamic_img_size": True}  # timm's name for it


def require_whole_patches(config: Any, image_size: int) -> None:
    if (patch := patch_size(config)) and image_size % patch:
        below = image_size - image_size % patch
        raise InputError(
            f"--image-size {image_size} is no multiple of the patch size {patch}, so the model would not see two "
            f"edges. Use {f'{below} or ' * bool(below)}{below + patch}"
        )


def asks_to_interpolate(model_type: str) -> bool:
    """Whether it takes other sizes only when told to. DINO and convolutional models always do."""
    classes: Any = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(CONFIG_MAPPING[model_type], ())
    forwards = [each.forward for each in (classes if isinstance(classes, tuple) else [classes])]
    return model_type in TABLES or any(INTERPOLATE in inspect.signature(each).parameters for each in forwards)


def accept_size(model: Any) -> None:
    if asks_to_interpolate(model.config.model_type):
        model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {INTERPOLATE: True}), with_kwargs=True)


@torch.no_grad()
def store_interpolated(model: Any, image_size: int) -> None:
    """Makes it a model of that size, which transformers then runs without being asked to interpolate."""
    if not (name := TABLES.get(model.config.model_type)):
        return
    embeddings = model.get_submodule(name.partition(".position_")[0])
    config = getattr(model.config, "vision_config", model.config)
    shaped_like_tokens = embeddings(torch.zeros(1, config.num_channels, image_size, image_size), **{INTERPOLATE: True})
    table = embeddings.interpolate_pos_encoding(shaped_like_tokens, image_size, image_size)
    owner, _, attribute = name.rpartition(".")
    shape = table.shape[-model.get_parameter(name).ndim :]
    setattr(model.get_submodule(owner), attribute, nn.Parameter(table.reshape(shape).clone()))
    config.image_size = image_size
