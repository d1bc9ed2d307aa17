"""Matrix products in the fastest library that this processor has.

torch sends fp32 products to MKL, which keeps its best kernels for Intel's processors. oneDNN is in the same wheel and
goes by the instructions alone. The processor and the shapes decide, never a timing, so that a run repeats bit for bit.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tunebook.environment import processor_vendor
from tunebook.hardware import blocked_weights

FEWEST_WEIGHTS = 2**17  # A smaller product ends before oneDNN has paid for its call.
# oneDNN's convolutions are faster than its product, but first copy the weight into their own layout.
FEWEST_CONVOLVED_ROWS, MOST_CONVOLVED_WEIGHTS = 48, 2**24
CHANNELS_AT_ONCE = 2048  # With more, they fall to a quarter of their speed for some numbers of rows.
ADDED_AT_ONCE = 2**22  # oneDNN adds to nothing in place, and a second gradient of a head would be large.


@cache
def prefers_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and processor_vendor() in ("AuthenticAMD", "HygonGenuine")


def is_plain_on_cpu(tensor: torch.Tensor) -> bool:
    """It has values, and no one is tracing or casting what happens to it."""
    is_traced = (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or type(tensor) not in (torch.Tensor, nn.Parameter)
    )
    return tensor.is_cpu and not is_traced and not torch.is_autocast_enabled("cpu")


def _is_large(weight: torch.Tensor) -> bool:
    """torch itself sends 16-bit products to oneDNN."""
    return weight.dtype == torch.float32 and weight.shape[-2:].numel() >= FEWEST_WEIGHTS


def suits_onednn(weight: torch.Tensor) -> bool:
    """`weight` is [..., out, in]."""
    return _is_large(weight) and is_plain_on_cpu(weight) and prefers_onednn()


def onednn_product(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """rows [M, in] times weight [out, in] transposed, without a gradient. The weight may be a transposed view."""
    rows, weight, bias = rows.detach(), weight.detach(), None if bias is None else bias.detach()
    if not _is_convolved(rows, weight):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()  # Other strides get a very slow kernel.
        return torch.ops.mkldnn._linear_pointwise(rows, dense, bias, "none", [], "")
    count = math.ceil(rows.shape[1] / CHANNELS_AT_ONCE)
    first, *others = zip(rows.chunk(count, dim=1), weight.chunk(count, dim=1), strict=True)
    output = _convolve(*first, bias)
    for part in others:
        output += _convolve(*part, None)
    return output


def _is_convolved(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    """On a wide transposed weight, as in a backward pass, oneDNN's product falls to a quarter of its speed."""
    return len(rows) >= FEWEST_CONVOLVED_ROWS and (_is_transposed(weight) or weight.numel() <= MOST_CONVOLVED_WEIGHTS)


def _is_transposed(weight: torch.Tensor) -> bool:
    return weight.stride(0) < weight.stride(1)


def scratch_bytes(rows: torch.Tensor, weight: torch.Tensor) -> int:
    """For a plan: what `product` holds on this CPU besides its result."""
    is_copied = _is_large(weight) and prefers_onednn() and _is_convolved(rows, weight)
    return weight.nbytes // math.ceil(rows.shape[1] / CHANNELS_AT_ONCE) if is_copied else 0


def _convolve(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The rows are the pixels of one line, with the channels last."""
    convolve, stored = (
        (functional.conv_transpose2d, weight.T) if _is_transposed(weight) else (functional.conv2d, weight)
    )
    line, kernel = rows.contiguous().view(1, 1, *rows.shape), stored.contiguous().view(len(stored), 1, 1, -1)
    # A kernel of one pixel ignores the dilation. Without it, torch would hand a single thread's work back to MKL.
    output = convolve(line.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(len(rows), -1).detach()


def _with_blocked(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    blocked = blocked_weights.in_use.get()
    is_worth_it = blocked and rows.dtype == weight.dtype and weight.numel() >= FEWEST_WEIGHTS and rows.numel()
    return blocked.product(rows, weight, bias) if blocked and is_worth_it else None


def product(rows: torch.Tensor, weight: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """rows [M, in] times weight [out, in] transposed, without a gradient."""
    if (result := _with_blocked(rows, weight)) is not None:
        return result if out is None else out.copy_(result)
    if not (suits_onednn(weight) and len(rows)):
        return torch.mm(rows, weight.T, out=out)
    return onednn_product(rows, weight) if out is None else out.copy_(onednn_product(rows, weight))


def add_weight_gradient(total: torch.Tensor, output_grad: torch.Tensor, rows: torch.Tensor) -> None:
    """To total [out, in], from [M, out] and [M, in]."""
    if not (suits_onednn(total) and len(rows)):
        total.addmm_(output_grad.T, rows)
        return
    size = max(1, ADDED_AT_ONCE // total.shape[1])
    for part, own in zip(total.split(size), output_grad.T.split(size), strict=True):
        part += onednn_product(own, rows.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        # Each gradient needs the other input, so a frozen weight lets the rows go.
        rows_wanted, weight_wanted, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if weight_wanted else None, weight if rows_wanted else None)
        return onednn_product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), gradient = ctx.saved_tensors, output_grads[0]
        return (
            None if weight is None else onednn_product(gradient, weight.T),
            None if rows is None else onednn_product(gradient.T, rows.T),
            gradient.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`functional.linear`, with its gradients."""
    if (result := _with_blocked(rows, weight, bias)) is not None:
        return result
    if suits_onednn(weight) and is_plain_on_cpu(rows) and rows.numel():
        return _Linear.apply(rows.reshape(-1, rows.shape[-1]), weight, bias).view(*rows.shape[:-1], -1)
    return functional.linear(rows, weight, bias)


class _OneDnnLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


def use_fastest_products(model: nn.Module) -> None:
    """For this model's linear layers. Off a CPU, and on one where torch's own are the fastest, it changes nothing."""
    for layer in model.modules() if prefers_onednn() else ():
        if type(layer) is nn.Linear and layer.weight.numel() >= FEWEST_WEIGHTS:
            layer.__class__ = _OneDnnLinear
