"""`torch.ops.npu` on the CPU.

Each call must bind to every wheel's schema, pass its meta function, and give the shapes and dtypes that this predicts.
The functions below add the numerics, and the documented limits that the meta functions do not check.
"""

from collections import Counter
from functools import cache, partial
from itertools import pairwise

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.npu import wheel

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
calls = Counter()


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert x.dtype in FLOATS and gamma.dtype in (x.dtype, torch.float32)
    assert 2 <= x.ndim <= 8 and gamma.shape == x.shape[-1:]
    scale = (x.float().square().mean(dim=-1, keepdim=True) + epsilon).rsqrt()
    return (x * scale * gamma).to(x.dtype), scale


def npu_swiglu(x, dim=-1):
    assert x.dtype in FLOATS and x.is_contiguous() and x.numel() and x.shape[dim] % 2 == 0
    gate, up = x.chunk(2, dim=dim)
    return functional.silu(gate) * up


def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    assert rotary_mode == "half" and x.ndim == 4 and x.dtype in FLOATS and cos.shape == sin.shape
    assert not (cos.requires_grad or sin.requires_grad) and max(cos.abs().max(), sin.abs().max()) <= 1
    batch, second, third, width = x.shape
    assert width % 2 == 0 and width < 896 and batch < 1000 and cos.shape[0] in (1, batch)
    heads_first = cos.shape[1:] == (1, third, width) and second < 1000
    assert heads_first or (cos.shape[1:] == (second, 1, width) and third < 1000)
    first_half, second_half = x.chunk(2, dim=-1)
    return x * cos.to(x.dtype) + torch.cat([-second_half, first_half], dim=-1) * sin.to(x.dtype)


def npu_moe_token_permute(tokens, indices):
    assert tokens.dtype in FLOATS and indices.dtype in (torch.int32, torch.int64)
    assert tokens.ndim == indices.ndim == 2 and len(tokens) == len(indices) > 0 and indices.shape[1] <= 512
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1]], order.argsort().int()


def npu_moe_token_unpermute(permuted, sorted_indices, probs):
    assert permuted.dtype == probs.dtype in FLOATS and sorted_indices.dtype == torch.int32
    assert probs.ndim == 2 and len(permuted) == len(sorted_indices) == probs.numel()
    return (permuted[sorted_indices.long()].unflatten(0, probs.shape) * probs[..., None]).sum(dim=1)


def npu_grouped_matmul(xs, weights, *, group_list, split_item, group_type, group_list_type=0):
    (x,), (weight,) = xs, weights
    assert not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)), "it has no backward"
    assert x.dtype == weight.dtype in FLOATS and group_list.dtype == torch.int64 and split_item in (2, 3)
    assert len(group_list) <= 1024 and (group_list_type == 0 or len(group_list) > 1)
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    assert ends == sorted(ends)
    groups = [slice(*bounds) for bounds in pairwise([0, *ends])]
    calls["empty expert"] += any(group.start == group.stop for group in groups)
    if group_type == 0:
        assert x.is_contiguous() and (weight.is_contiguous() or weight.mT.is_contiguous())
        assert ends[-1] == len(x) and weight.shape[:2] == (len(ends), x.shape[1]) and max(weight.shape) < 65536
        return [torch.cat([x[group] @ matrix for group, matrix in zip(groups, weight, strict=True)])]
    assert group_type == 2 and x.T.is_contiguous() and weight.is_contiguous()
    assert ends[-1] == x.shape[1] == len(weight) and max(len(x), weight.shape[1]) < 65536
    # The worst that an empty group's part could hold.
    unwritten = x.new_full((len(x), weight.shape[1]), torch.nan)
    return [torch.stack([x[:, g] @ weight[g] if g.stop > g.start else unwritten for g in groups])]


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=2**31 - 1, next_tockens=2**31 - 1, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    assert input_layout == "TND" and query.dtype == key.dtype == value.dtype in FLOATS
    assert pse is padding_mask is prefix is None and pre_tockens == next_tockens == 2**31 - 1 and not inner_precise
    assert query.shape[1] == head_num and head_num % key.shape[1] == 0 and query.shape[2] == key.shape[2] <= 768
    ends = actual_seq_qlen
    assert ends == actual_seq_kvlen == sorted(set(ends)) and ends[0] > 0 and ends[-1] == len(query) <= 2**20
    assert len(ends) <= 1024 and 0 < keep_prob <= 1
    is_causal = atten_mask is not None  # without a mask, sparse_mode is ignored
    if is_causal:
        assert sparse_mode in (2, 3) and atten_mask.dtype == torch.bool and torch.equal(atten_mask, _above_diagonal())
    outputs = []
    for start, end in pairwise([0, *ends]):
        q, k, v = (states[start:end].transpose(0, 1).float() for states in (query, key, value))
        k, v = (states.repeat_interleave(head_num // len(states), dim=0) for states in (k, v))
        scores = q @ k.mT * scale
        scores = scores + torch.full_like(scores, -torch.inf).triu(1) if is_causal else scores
        outputs.append((functional.dropout(scores.softmax(dim=-1), 1 - keep_prob) @ v).transpose(0, 1))
    return torch.cat(outputs).to(query.dtype), *[torch.empty(0)] * 3, 0, 0, 0


@cache
def _above_diagonal():
    return torch.arange(2048)[:, None] < torch.arange(2048)


STAND_INS = {name: function for name, function in globals().copy().items() if name.startswith("npu_")}


def _namespace(version):
    return "npu_" + version.replace(".", "_")


def _checked(name, *args, **kwargs):
    calls[name] += 1
    result = STAND_INS[name](*args, **kwargs)
    found = [(tensor.shape, tensor.dtype) for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("meta"), (args, kwargs))
    for version in wheel.VERSIONS:
        predicted = tree_leaves(getattr(getattr(torch.ops, _namespace(version)), name)(*args, **kwargs))
        used = 1 if name == "npu_fusion_attention" else len(found)  # the rest serve the vendor's backward
        assert found[:used] == [(tensor.shape, tensor.dtype) for tensor in predicted[:used]], (name, version)
    return result


@cache
def install():
    """Returns the libraries, which must stay alive."""
    libraries = {version: torch.library.Library(_namespace(version), "DEF") for version in wheel.VERSIONS}
    ours = torch.library.Library("npu", "DEF")
    for name in STAND_INS:
        for version, library in libraries.items():
            library.define(wheel.schemas(version)[name])
            library.impl(name, wheel.meta_functions(version)[name], "Meta")
        ours.define(wheel.schemas(wheel.VERSIONS[0])[name])
        ours.impl(name, partial(_checked, name), "CompositeImplicitAutograd")
    return ours, libraries
