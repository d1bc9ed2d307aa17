"""The tuners. Each takes the backbone and a size per block, makes its weights, and attaches itself with hooks.

Tokens have the shape [B, T, width], with any class token first.
"""

import re
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.vit.modeling_vit import eager_attention_forward

from tunebook import InputError
from tunebook.model import inject_lora

from .architectures import QUERIES_AND_VALUES
from .backbone import Backbone

TOKEN_STD = 0.02
ADAPTFORMER_SCALE = 0.1
# Elsewhere SSF shifts only a layer with a bias to merge the shift into. Stored runs of these have every shift.
ALWAYS_SHIFTED = ("vit", "dinov2")


def sized_blocks(backbone: Backbone, sizes: list[int]) -> list[tuple[str, Any, int]]:
    """Each block that is to be tuned: its number as a key, the block, and its size."""
    pairs = enumerate(zip(backbone.blocks, sizes, strict=True))
    return [(str(number), block, size) for number, (block, size) in pairs if size]


def bottleneck(width: int, size: int, activation: nn.Module) -> nn.Sequential:
    """Its output is zero at the start."""
    up = nn.Linear(size, width)
    nn.init.zeros_(up.weight)
    nn.init.zeros_(up.bias)
    return nn.Sequential(nn.Linear(width, size), activation, up)


class Adapter(nn.ModuleDict):
    """A bottleneck with its own residual, after each MLP."""

    def __init__(self, backbone: Backbone, sizes: list[int]) -> None:
        super().__init__()
        for key, block, size in sized_blocks(backbone, sizes):
            self[key] = bottleneck(backbone.width, size, nn.GELU())
            block.mlp.register_forward_hook(partial(self.adapt, key))

    def adapt(self, key: str, _mlp: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output + self[key](output)


class AdaptFormer(nn.ModuleDict):
    """A scaled bottleneck beside each MLP."""

    def __init__(self, backbone: Backbone, sizes: list[int]) -> None:
        super().__init__()
        for key, block, size in sized_blocks(backbone, sizes):
            self[key] = bottleneck(backbone.width, size, nn.ReLU())
            block.mlp.register_forward_hook(partial(self.adapt, key))

    def adapt(self, key: str, _mlp: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return output + ADAPTFORMER_SCALE * self[key](inputs[0])


class Lora(nn.Module):
    """peft's low-rank update of the query and value projections, with alpha equal to the rank."""

    def __init__(self, backbone: Backbone, sizes: list[int]) -> None:
        super().__init__()
        names = {module: name for name, module in backbone.model.named_modules()}
        if backbone.architecture:
            ranks = {
                names[getattr(backbone.attention(block), projection)]: size
                for _, block, size in sized_blocks(backbone, sizes)
                for projection in ("q_proj", "v_proj")
            }
        else:
            linear = [name for module, name in names.items() if isinstance(module, nn.Linear)]
            ranks = {name: sizes[0] for name in linear if name.rpartition(".")[2] in QUERIES_AND_VALUES}
        if not ranks:
            raise InputError("this backbone has no attention layers for lora. Choose --method linear, bitfit or full")
        patterns = {re.escape(name): rank for name, rank in ranks.items()}
        settings = LoraConfig(target_modules="|".join(patterns), rank_pattern=patterns, alpha_pattern=patterns)
        inject_lora(backbone.model, settings)

    def merge(self, backbone: Backbone) -> None:
        for name, module in list(backbone.model.named_modules()):
            if isinstance(module, LoraLayer):
                module.merge()
                backbone.model.set_submodule(name, module.get_base_layer())


class Prefix(nn.ParameterDict):
    """Extra keys and values in each attention layer."""

    def __init__(self, backbone: Backbone, sizes: list[int]) -> None:
        super().__init__()
        for key, block, size in sized_blocks(backbone, sizes):
            self[key] = nn.Parameter(TOKEN_STD * torch.randn(2, size, backbone.width))
            backbone.attention(block).get_prefix = partial(self.__getitem__, key)
        config = backbone.attention(backbone.blocks[0]).config
        plain = config._attn_implementation
        attend = eager_attention_forward if plain == "eager" else sdpa_attention_forward
        AttentionInterface.register(f"{plain}_with_prefix", partial(_attend_with_prefix, attend))
        config._attn_implementation = f"{plain}_with_prefix"


def _attend_with_prefix(
    attend: Any,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    **kwargs: Any,
) -> Any:
    if hasattr(module, "get_prefix"):
        prefix, (batch, heads, _, head_width) = module.get_prefix(), key.shape
        # [2, length, width] -> [2, B, heads, length, head_width]
        extra = prefix.to(key.dtype).view(2, 1, -1, heads, head_width).transpose(2, 3).expand(-1, batch, -1, -1, -1)
        key, value = torch.cat([extra[0], key], dim=2), torch.cat([extra[1], value], dim=2)
    return attend(module, query, key, value, mask, **kwargs)


def _insert_tokens(owner: nn.Module, name: str, _block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """After the first token, since DINOv3 takes the last ones for the patches and gives them their positions."""
    hidden = inputs[0]
    extra = getattr(owner, name).to(hidden.dtype).expand(hidden.shape[0], -1, -1)  # `len` would fix ONNX's batch
    return torch.cat([hidden[:, :1], extra, hidden[:, 1:]], dim=1), *inputs[1:]


def _drop_mask(_block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """While it is traced, transformers builds a mask that hides nothing, and that is too short for the prompts."""
    return inputs[0], *(None for _ in inputs[1:])


def _drop_tokens(count: int, _block: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    """Also keeps prompts out of the mean of the patch tokens, which some classifiers read."""
    return torch.cat([output[:, :1], output[:, 1 + count :]], dim=1)


class Prompt(nn.ParameterDict):
    """Extra tokens, new at each block (VPT-deep)."""

    def __init__(self, backbone: Backbone, sizes: list[int]) -> None:
        super().__init__()
        for key, block, size in sized_blocks(backbone, sizes):
            self[key] = nn.Parameter(TOKEN_STD * torch.randn(size, backbone.width))
            block.register_forward_pre_hook(partial(_insert_tokens, self, key))
            block.register_forward_pre_hook(_drop_mask)
            block.register_forward_hook(partial(_drop_tokens, size))

    def start_as_patches(self, backbone: Backbone, pixels: torch.Tensor) -> None:
        """Random prompts draw attention, and leave little of some backbones' features. A patch token does not."""

        def take(prompts: torch.Tensor, _block: nn.Module, inputs: tuple[Any, ...]) -> None:
            patches = inputs[0][0].chunk(2)[1].float()  # Other kinds of token come first.
            chosen = patches[torch.randint(len(patches), (len(prompts),))]
            prompts.copy_(TOKEN_STD * functional.layer_norm(chosen, chosen.shape[1:]))

        with ExitStack() as hooks:
            for key, prompts in self.items():
                block = backbone.blocks[int(key)]
                hooks.enter_context(block.register_forward_pre_hook(partial(take, prompts), prepend=True))
            backbone.model(pixels)


class ShallowPrompt(nn.Module):
    """Extra tokens at the input, carried through all blocks (VPT-shallow)."""

    def __init__(self, backbone: Backbone, sizes: list[int]) -> None:
        super().__init__()
        self.tokens = nn.Parameter(TOKEN_STD * torch.randn(sizes[0], backbone.width))
        # First in line, so that deep prompts drop only their own.
        backbone.blocks[0].register_forward_pre_hook(partial(_insert_tokens, self, "tokens"), prepend=True)
        backbone.blocks[-1].register_forward_hook(partial(_drop_tokens, sizes[0]))
        for block in backbone.blocks:
            block.register_forward_pre_hook(_drop_mask)


class ScaleShift(nn.Module):
    def __init__(self, layer: Any, shifts: bool = True) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(len(layer.weight)))
        self.shift = nn.Parameter(torch.zeros(len(layer.weight))) if shifts else None
        layer.register_forward_hook(self.apply_to)

    def apply_to(self, layer: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        shape = (-1, 1, 1) if isinstance(layer, nn.Conv2d) else (-1,)
        scale = self.scale.view(shape).to(output.dtype)
        if self.shift is None:
            return output * scale
        return torch.addcmul(self.shift.view(shape).to(output.dtype), output, scale)


class Ssf(nn.ModuleDict):
    """A scale and a shift after the patch embedding and each linear layer and norm."""

    def __init__(self, backbone: Backbone, _sizes: list[int]) -> None:
        always, layers = backbone.model.config.model_type in ALWAYS_SHIFTED, self.layers(backbone)
        super().__init__({key: ScaleShift(layer, always or layer.bias is not None) for key, layer in layers.items()})

    @staticmethod
    def layers(backbone: Backbone) -> dict[str, Any]:
        outside = [*backbone.heads, *backbone.unread, getattr(backbone.model, "tuners", nn.Module())]
        left_out = {module for part in outside for module in part.modules()}
        modules = {name: module for name, module in backbone.body.named_modules() if module not in left_out}
        # A layer that LoRA wraps counts as one, with its update.
        wrappers = tuple(f"{name}." for name, module in modules.items() if isinstance(module, LoraLayer))
        return {
            name.replace(".", "_"): module
            for name, module in modules.items()
            if isinstance(module, nn.Linear | nn.LayerNorm | nn.Conv2d | LoraLayer) and not name.startswith(wrappers)
        }

    def merge(self, backbone: Backbone) -> None:
        for key, layer in self.layers(backbone).items():
            tuner: Any = self[key]
            if layer.bias is None and tuner.shift is not None:
                raise InputError("ssf cannot be merged into this backbone: its attention has no biases for the shifts")
            layer.weight.mul_(tuner.scale.view(-1, *[1] * (layer.weight.ndim - 1)))
            if layer.bias is not None:
                layer.bias.mul_(tuner.scale).add_(tuner.shift)


class Side(nn.Module):
    """A small convolutional network on the image, blended into the class token, or the mean token, by a gate."""

    def __init__(self, backbone: Backbone, sizes: list[int]) -> None:
        super().__init__()
        channels = [3, *(sizes[0] * factor for factor in (1, 2, 4, 8))]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(channels):
            # Batch norm would make a sample's loss depend on its micro-batch.
            layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(1, outputs), nn.GELU()]
        self.network = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], backbone.width)
        )
        self.gate = nn.Parameter(torch.tensor([2.0]))  # the backbone's share starts at 88%
        self._features = torch.empty(0)
        backbone.embeddings.register_forward_pre_hook(self.look)
        if backbone.final_norm:
            backbone.final_norm.register_forward_hook(self.blend)
        else:
            backbone.heads[0].register_forward_pre_hook(lambda _, inputs: (self.gated(inputs[0]),))

    def look(self, _embeddings: nn.Module, inputs: Any) -> None:
        self._features = self.network(inputs[0])

    def gated(self, features: torch.Tensor) -> torch.Tensor:
        share = self.gate.sigmoid()
        return (share * features + (1 - share) * self._features).to(features.dtype)

    def blend(self, _norm: nn.Module, _inputs: Any, tokens: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.gated(tokens[:, 0])[:, None], tokens[:, 1:]], dim=1)
