"""Runs code on fake tensors, and counts its FLOPs, its memory and what its collectives would receive.

Integers and booleans stay real, so that the code can read its lengths and positions as it does in training.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed._tools.fake_collectives  # the collectives' shapes
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tunebook.hardware.attention import strip_bytes
from tunebook.hardware.memory import tracing_an_accelerator
from tunebook.hardware.products import scratch_bytes
from tunebook.vlm.planning.live_memory import LiveMemory

aten, c10d = torch.ops.aten, torch.ops.c10d

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
# With the place of the query among the arguments, and the products that it takes for each pair of tokens.
ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 5),
}


class Tally(TorchDispatchMode):
    """`totals` has `flops`, and for each collective the bytes that one rank receives from the others, on a ring."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()
        self.memory = LiveMemory()
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on its local part.
        kwargs, operator = kwargs or {}, func.overloadpacket
        if active_fake_mode():  # DTensor is working out a shape.
            return func(*args, **kwargs)
        if operator is aten._local_scalar_dense and isinstance(args[0], FakeTensor):
            return 0.0  # such as the probability of a generated token
        if func is aten.eq.Scalar and isinstance(args[0], FakeTensor) and args[0].is_floating_point():
            return torch.zeros(args[0].shape, dtype=torch.bool)  # A model is looking for tiles that are only padding.
        if func is aten.index.Tensor and isinstance(args[0], FakeTensor):
            args = args[0], [part for index in args[1] for part in _as_positions(index)]
        if func.namespace == "c10d":
            self._count_collective(operator, args)
        output = _grouped_product(*args, **kwargs) if operator is aten._grouped_mm else self._run(func, args, kwargs)
        self.totals["flops"] += _flops(func, args, kwargs, output)
        for tensor in output if isinstance(output, tuple | list) else [output]:
            if isinstance(tensor, FakeTensor):
                self.memory.note(tensor.untyped_storage())
        if scratch := _scratch_bytes(operator, args):
            self.memory.add("activations", scratch)
            self.memory.add("activations", -scratch)
        return output

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace == "aten" and not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(args)):
            with self._fakes:
                new = func(*args, **kwargs)
            # FSDP2 gathers weights of mixed dtypes as bytes.
            if isinstance(new, torch.Tensor) and (new.is_floating_point() or new.dtype == torch.uint8):
                return new
        return func(*args, **kwargs)

    def _count_collective(self, operator: Any, args: Any) -> None:
        size = ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject))).size()
        others = (size - 1) / size
        if operator is c10d._allgather_base_:
            self.totals["all_gather"] += round(args[0].nbytes * others)
        elif operator is c10d._reduce_scatter_base_:
            self.totals["reduce_scatter"] += round(args[1].nbytes * others)
        elif operator is c10d.allreduce_:
            self.totals["all_reduce"] += round(2 * sum(tensor.nbytes for tensor in args[0]) * others)
        elif operator is c10d.alltoall_base_:
            self.totals["all_to_all"] += round(args[0].nbytes * others)
            if not isinstance(args[1], FakeTensor):
                args[0].copy_(args[1])  # The counts of tokens: every rank routes as this one does.
        else:
            raise NotImplementedError(f"the traffic of {operator} is not counted")


def _as_positions(index: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
    """A mask's values decide the result's shape, and a fake tensor's operators do not read them."""
    return index.nonzero().unbind(dim=1) if index is not None and index.dtype == torch.bool else [index]


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """torch has its shape only for bf16 on CUDA."""
    groups = (len(offs),) if right.ndim == 2 else ()
    return left.new_empty(*groups, len(left), right.shape[-1])


def _scratch_bytes(operator: Any, args: Any) -> int:
    if not tracing_an_accelerator.is_set():
        if operator in ATTENTION:
            place = ATTENTION[operator][0]
            # A strip lives until the next is made. The backward pass holds their gradients too.
            return (3 if place else 2) * strip_bytes(args[place + 1])
        return scratch_bytes(args[-2], args[-1].T) if operator in (aten.mm, aten.addmm) else 0
    return (
        _attention_workspace(*args[1:3]) if operator is aten._scaled_dot_product_flash_attention_for_cpu_backward else 0
    )


def _attention_workspace(query: torch.Tensor, key: torch.Tensor) -> int:
    """Flash attention's backward pass sums the queries' gradient in fp32, and those of shared keys for each head."""
    return query.numel() * (torch.float32.itemsize + 2 * query.itemsize * (key.shape[1] < query.shape[1]))


def _flops(func: Any, args: Any, kwargs: Any, output: Any) -> int:
    operator = func.overloadpacket
    if operator is aten._grouped_mm:
        return int(2 * args[0].numel() * args[1].shape[-1])
    if operator in ATTENTION:
        place, products = ATTENTION[operator]
        names = [argument.name for argument in func._schema.arguments]
        is_causal = (dict(zip(names, args, strict=False)) | kwargs).get("is_causal")
        return int(2 * products * args[place].numel() * args[place + 1].shape[2]) // (2 if is_causal else 1)
    return int(flop_registry[operator](*args, **kwargs, out_val=output)) if operator in flop_registry else 0
