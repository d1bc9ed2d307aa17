"""What the workloads at real sizes share: random weights, peft's adapters, and the count of their work."""

import math
import os
import re
from collections.abc import Callable, Collection
from importlib import import_module, resources
from itertools import groupby
from pathlib import Path

import torch
import yaml
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from tunebook import LanguageConfig, digest, seeded, write_json
from tunebook.core.tensor_files import INDEX_FILE, TensorFiles, TensorInfo, write_model_files, write_tensor_files
from tunebook.model.lora import reset_lora
from workload import active_weights

PRESET = ("--config", "lora")
SHARD_BYTES = 2**31
EMBEDDING_STD = 0.5


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config)


def write_random_model(config: PreTrainedConfig, folder: Path, never_chosen: Collection[int] = ()) -> PreTrainedModel:
    """In bf16 and transformers' own layout. Weights of the same shapes are kept. Returns the model without weights.

    Greedy decoding picks none of the tokens in `never_chosen`.
    """
    config.dtype = torch.bfloat16
    model = empty_model(config)
    config.save_pretrained(folder)
    tensors = {name: TensorInfo(tuple(value.shape), torch.bfloat16) for name, value in model.state_dict().items()}

    def draw(name: str) -> torch.Tensor:
        """At the tiny models' scales, so that a picture matters and the tokens spread over the experts."""
        owner, value = (
            model.get_submodule(name.rpartition(".")[0]),
            torch.empty(tensors[name].shape, dtype=config.dtype),
        )
        if value.ndim == 1:
            return value.fill_(not name.endswith("bias"))
        fan_in = value[0].numel() if isinstance(owner, nn.Conv2d | nn.Conv3d) else value.shape[-1]
        with seeded(name):
            value.normal_(std=EMBEDDING_STD if isinstance(owner, nn.Embedding) else fan_in**-0.5)
        if owner is model.lm_head:
            value[list(never_chosen)] = 0  # Some other token always has a positive score.
        return value

    stamp, shapes = folder / "written", digest({name: info.shape for name, info in tensors.items()})
    if not stamp.exists():
        if any(folder.glob("*.safetensors")):
            raise SystemExit(f"{folder} holds unfinished or foreign weights; remove it or name another folder")
        write_model_files(folder, tensors, draw, SHARD_BYTES)
        stamp.write_text(shapes)
    if stamp.read_text() != shapes:
        raise SystemExit(f"{folder} holds another workload's weights; remove it or name another folder")
    return model


def write_hollow_model(config: PreTrainedConfig, folder: Path) -> None:
    """Sparse files of the right size, for a model that is too large for the disk. See `draw_when_read`."""
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    tensors = {name: TensorInfo(tuple(w.shape), config.dtype) for name, w in empty_model(config).state_dict().items()}
    homes = {name: f"model-{number // 20}.safetensors" for number, name in enumerate(tensors)}
    files = {file: {name: tensors[name] for name in names} for file, names in groupby(tensors, homes.__getitem__)}
    write_tensor_files(folder, files, [], lambda _: torch.empty(0))  # headers only
    write_json(folder / INDEX_FILE, {"weight_map": homes})
    for file, own in files.items():
        os.truncate(folder / file, (folder / file).stat().st_size + sum(info.nbytes for info in own.values()))


def draw_when_read(device: torch.device) -> Callable[[TensorFiles, str, range], torch.Tensor]:
    """In place of `TensorFiles.read_flat`: values at the scales of `write_random_model`, drawn on the device."""

    def read_flat(files: TensorFiles, name: str, elements: range) -> torch.Tensor:
        info = files.tensors[name]
        values = torch.empty(len(elements), dtype=info.dtype, device=device)
        if len(info.shape) == 1:
            return values.fill_(not name.endswith("bias"))
        fan_in = info.shape[-1] if len(info.shape) < 4 else math.prod(info.shape[1:])
        return values.normal_(std=EMBEDDING_STD if "embed_tokens" in name else fan_in**-0.5)

    return read_flat


def with_adapters(model: PreTrainedModel, recipe: str) -> nn.Module:
    """peft's model with the rank and the targets of the recipe's preset, and the first values that the recipe draws."""
    package = f"tunebook.recipes.{recipe}"
    rank = yaml.safe_load((resources.files(package) / "configs/lora.yaml").read_text())["lora_rank"]
    targets = import_module(f"{package}.freeze")
    modules = [name for name, _ in model.named_modules() if re.fullmatch(targets.LORA_MODULES, name)]
    settings = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=modules, target_parameters=targets.LORA_PARAMETERS
    )
    adapted: nn.Module = get_peft_model(model, settings)
    if model.device.type != "meta":
        reset_lora(model, LanguageConfig.seed)
    return adapted


def attention_flops(layers: int, width: int, tokens: int, keys: float) -> float:
    """Of a forward pass in which a token sees `keys` keys on average. `width` is that of all query heads."""
    return 4 * layers * width * tokens * keys


def decoder_flops(model: PreTrainedModel, tokens: int, supervised: int) -> float:
    """Forward and backward with frozen weights, which need no gradient of their own. The adapters are left out."""
    layers = model.model.language_model.layers
    first = layers[0].self_attn
    # The last MLP and the head matter only at supervised positions, and nothing trains below the first projections.
    last_mlp = active_weights(layers[-1].mlp)
    forward_only = sum(map(active_weights, (first.q_proj, first.k_proj, first.v_proj)))
    per_token = 4 * (active_weights(layers) - last_mlp) - 2 * forward_only
    per_supervised = 4 * (last_mlp + active_weights(model.lm_head))
    attention = 3 * attention_flops(len(layers), first.q_proj.out_features, tokens, tokens / 2)
    return per_token * tokens + per_supervised * supervised + attention
