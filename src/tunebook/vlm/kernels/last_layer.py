"""Spares the last decoder layer its recomputation, and runs its MLP only at the positions whose output is read.

After this layer no position affects another. Its router still sees every token, so load statistics stay whole.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tunebook.model.experts import find_experts
from tunebook.model.recompute import enable_recompute
from tunebook.model.wrappers import language_backbone

NEEDED_ROWS = "needed_rows"


def recompute_all_but_last(model: PreTrainedModel) -> None:
    """The last layer would be recomputed at once after the loss, so that would save little memory."""
    enable_recompute(model)
    for layer in [*getattr(language_backbone(model), "layers", ())][1:][-1:]:
        layer.gradient_checkpointing = False


def skip_unread_rows(backbone: nn.Module) -> None:
    """A forward pass with `needed_rows` [N], counted over the flattened batch, then gives wrong values elsewhere."""
    layer = [None, *getattr(backbone, "layers", ())][-1]
    attention, mlp = getattr(layer, "self_attn", None), getattr(layer, "mlp", None)
    if attention is None or mlp is None:
        return
    parts = [experts.outermost for experts in find_experts(mlp)]
    parts += [part for part in (mlp, getattr(mlp, "shared_experts", None)) if hasattr(part, "down_proj")]

    trimmer = _Trimmer()
    # Attention gets the layer's arguments, also when it is recomputed. The layer's own hooks would not run then.
    attention.register_forward_pre_hook(trimmer.note_rows, with_kwargs=True)
    for part in parts:
        part.register_forward_pre_hook(trimmer.select)
        part.register_forward_hook(trimmer.put_back)


class _Trimmer:
    _rows: torch.Tensor | None = None
    _shape: torch.Size

    def note_rows(self, _attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        rows = kwargs.get(NEEDED_ROWS)
        # Never none at all: this rank's weights still need a gradient, to reduce with the others'.
        self._rows = rows.new_zeros(1) if rows is not None and not len(rows) else rows
        return args, {name: value for name, value in kwargs.items() if name != NEEDED_ROWS}

    def select(self, _part: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        self._shape = inputs[0].shape
        return inputs if self._rows is None else tuple(each.flatten(0, -2)[self._rows] for each in inputs)

    def put_back(self, _part: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if self._rows is None:
            return output
        whole = output.new_zeros(self._shape[:-1].numel(), output.shape[1])
        return whole.index_copy(0, self._rows, output).view(self._shape)
