"""Frozen weights in bitsandbytes' 4-bit NormalFloat, in blocks of 64 with a scale each.

A quantised `weight` becomes the parameters `weight_codes` and `weight_scales`, and itself stays as a shape on the meta
device. The codes stay bytes: viewed as floats, some would be NaNs, whose bits a copy on an accelerator need not keep.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tunebook.core.errors import InputError
from tunebook.hardware.products import product
from tunebook.model.bnb import import_bitsandbytes
from tunebook.model.experts import WEIGHTS, find_experts
from tunebook.model.lora import is_lora, tied_names
from tunebook.model.parameters import CODES, SCALES, plain_name
from tunebook.model.wrappers import language_backbone

BLOCK = 64
DECODE = "tunebook::decode_nf4"
WITH_KERNELS = ("cuda", "cpu")


def require_bitsandbytes() -> None:
    if not import_bitsandbytes():
        raise InputError("--quantize nf4 needs bitsandbytes: pip install bitsandbytes")


def encode(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Flat codes and scales. A scale is a block's largest magnitude, so the values' own dtype holds it exactly."""
    if values.device.type in WITH_KERNELS:
        codes, scales = torch.ops.bitsandbytes.quantize_4bit(values, BLOCK, "nf4", torch.uint8)
        return codes.flatten(), scales.to(values.dtype)
    # Elsewhere its operator calls `bucketize`, which an NPU runs on its slow CPU cores.
    blocks = values.reshape(-1, BLOCK).float()
    scales, levels = blocks.abs().amax(dim=1), _levels()
    scaled = (blocks * (1.0 / scales.clamp(min=1e-38))[:, None]).view(-1, 2)
    codes = torch.zeros_like(scaled)
    for bound in ((levels[:-1] + levels[1:]) / 2).tolist():
        codes += scaled > bound
    return (16 * codes[:, 0] + codes[:, 1]).to(torch.uint8), scales.to(values.dtype)


def decode(codes: torch.Tensor, scales: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.ops.tunebook.decode_nf4(codes.byte().view(-1, 1), scales.flatten().float(), scales.dtype).view(shape)


def _decode(pairs: torch.Tensor, absmax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    blocks = len(absmax), BLOCK
    if pairs.device.type in WITH_KERNELS:
        return torch.ops.bitsandbytes.dequantize_4bit(pairs, absmax, BLOCK, "nf4", blocks, dtype)
    # Elsewhere its operator would try `torch.compile` first, and again at every call where that fails.
    levels = functional.embedding(pairs.int(), _levels_by_byte(pairs.device)).view(blocks)
    return levels.mul_(absmax[:, None]).to(dtype)


# As an operator of its own, it tells the shape of its result without bitsandbytes.
torch.library.define(DECODE, "(Tensor pairs, Tensor absmax, ScalarType dtype) -> Tensor")
torch.library.impl(DECODE, "default", _decode)
torch.library.register_fake(DECODE, lambda pairs, absmax, dtype: absmax.new_empty(len(absmax), BLOCK, dtype=dtype))


@cache
def _levels() -> torch.Tensor:
    """The 16 values, in rising order."""
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type("nf4", device="cpu")


@cache
def _levels_by_byte(device: torch.device) -> torch.Tensor:
    """[256, 2]: a byte holds two codes, the first in its upper half."""
    return torch.cartesian_prod(_levels(), _levels()).to(device)


@dataclass(frozen=True)
class Quantized:
    """One module's weight. Its blocks run along the first dimension, or along the second after the experts."""

    module: nn.Module
    name: str

    @property
    def shape(self) -> torch.Size:
        return getattr(self.module, self.name).shape

    @property
    def codes(self) -> torch.Tensor:
        return getattr(self.module, self.name + CODES)

    @property
    def scales(self) -> torch.Tensor:
        return getattr(self.module, self.name + SCALES)


def quantized_weights(model: nn.Module) -> dict[str, Quantized]:
    """By plain name."""
    places = [name.removesuffix(CODES).rpartition(".") for name, _ in model.named_parameters() if name.endswith(CODES)]
    return {plain_name(f"{path}.{name}"): Quantized(model.get_submodule(path), name) for path, _, name in places}


def quantize_decoder(model: nn.Module, spared: Collection[str] = ()) -> None:
    """Makes room for the codes of the decoder's frozen linear layers and experts, except the `spared` names.

    Call it on the meta device, after `set_storage_dtypes`.
    """
    decoder, spared = set(language_backbone(model).modules()), {*spared, *tied_names(model)}
    experts = {each.module for each in find_experts(model) if not each.module.is_transposed}
    for path, module in model.named_modules():
        is_linear = type(module) is nn.Linear and module in decoder and not is_lora(f"{path}.")
        for name in ["weight"] if is_linear else WEIGHTS if module in experts else ():
            weight = getattr(module, name)
            if not (
                weight.requires_grad or plain_name(f"{path}.{name}") in spared or weight.shape[-2:].numel() % BLOCK
            ):
                _replace_by_codes(module, name)
                module.__class__ = _QuantizedLinear if is_linear else type(module)
    if not quantized_weights(model):
        raise InputError(
            "--quantize nf4 is for a frozen decoder, so it needs --lora-rank. It reads the weights from a model "
            "folder, so export a fully tuned checkpoint first"
        )


def _replace_by_codes(module: nn.Module, name: str) -> None:
    weight = getattr(module, name).detach()
    blocks = *weight.shape[:-2], weight.shape[-2:].numel() // BLOCK
    delattr(module, name)
    setattr(module, name, weight)
    stored = {CODES: weight.new_empty(*blocks, BLOCK // 2, dtype=torch.uint8), SCALES: weight.new_empty(blocks)}
    for ending, empty in stored.items():
        setattr(module, name + ending, nn.Parameter(empty, requires_grad=False))


class Product(torch.autograd.Function):
    """`multiply(rows, codes, scales, transposed)` decodes the weight in each direction, so autograd keeps none."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, multiply: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.multiply = multiply
        return multiply(rows, codes, scales, False)

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.multiply(output_grads[0].contiguous(), *ctx.saved_tensors, True), None, None, None


class _QuantizedLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = Product.apply(input, self.weight_codes, self.weight_scales, self._multiply)
        return output if self.bias is None else output + self.bias

    def _multiply(
        self, rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        weight = decode(codes, scales, self.weight.shape)
        return product(rows.flatten(0, -2), weight.T if transposed else weight).unflatten(0, rows.shape[:-1])
