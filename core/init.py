"""Named strategies for the parameters that a checkpoint does not supply."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn

from tunebook.core.errors import InputError, first_few, log
from tunebook.core.seeds import seeded
from tunebook.core.shards import assign, from_each_rank, local_part

LARGEST_PLAUSIBLE = 1e7

STRATEGIES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "zero": nn.init.zeros_,
    "uniform": partial(nn.init.uniform_, a=-0.1, b=0.1),
    "normal": partial(nn.init.normal_, std=0.02),
    "xavier_uniform": nn.init.xavier_uniform_,
    "xavier_normal": nn.init.xavier_normal_,
    "kaiming_uniform": nn.init.kaiming_uniform_,
    "kaiming_normal": nn.init.kaiming_normal_,
    "orthogonal": nn.init.orthogonal_,
}


def looks_uninitialised(tensor: torch.Tensor) -> bool:
    """NaN, Inf, or a mean magnitude or spread above 1e7. Of a sharded tensor, this judges the local part."""
    values = local_part(tensor)
    if values.numel() == 0 or not values.is_floating_point():
        return False
    # Neither statistic can exceed the largest magnitude, and finding that needs no copy.
    if all(abs(float(extreme)) <= LARGEST_PLAUSIBLE for extreme in torch.aminmax(values)):
        return False
    values = values.cpu().double()
    return not (values.abs().mean() <= LARGEST_PLAUSIBLE and values.std(correction=0) <= LARGEST_PLAUSIBLE)


def initialise_parameters(
    model: nn.Module,
    strategy: str | None,
    missing: Collection[str] = (),
    *,
    seed: int = 0,
    embedding_std: float | None = None,
) -> list[str]:
    """Fills the `missing` parameters and those that look uninitialised, and returns their names.

    With no strategy, having any is an error. `embedding_std` draws embeddings from a normal distribution instead.
    The values depend on the seed and the name alone. Every rank must call this.
    """
    if strategy is not None and strategy not in STRATEGIES:
        raise InputError(f"--init-strategy takes {', '.join(STRATEGIES)}, not {strategy}")
    parameters = dict(model.named_parameters())
    suspect = [name for name, value in parameters.items() if name not in missing and looks_uninitialised(value)]
    broken = sorted(set().union(*from_each_rank(suspect)))
    if strategy is None:
        advice = "Check --load, or name an --init-strategy to fill them"
        if missing:
            raise InputError(f"the checkpoint lacks {first_few(sorted(missing))}. {advice}")
        if broken:
            raise InputError(f"the checkpoint has NaN, infinite or huge values in {first_few(broken)}. {advice}")
        return []

    names = [*sorted(missing), *broken]
    for name in names:
        reason = "looks uninitialised" if name in broken else "is not in the checkpoint"
        if name not in parameters:
            log.warning("the buffer %s %s and keeps the model's default", name, reason)
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        with seeded(seed, name):
            assign(parameters[name], _draw(owner, parameters[name].shape, strategy, embedding_std))
        drawn_normal = isinstance(owner, nn.Embedding) and embedding_std is not None
        log.warning("%s %s: initialised with %s", name, reason, f"N(0, {embedding_std})" if drawn_normal else strategy)
    return names


def _draw(owner: nn.Module, shape: torch.Size, strategy: str, embedding_std: float | None) -> torch.Tensor:
    value = torch.empty(shape)
    if isinstance(owner, nn.Embedding) and embedding_std is not None:
        value.normal_(std=embedding_std)
    elif value.ndim == 3 and not isinstance(owner, nn.Conv1d):
        # A stack of matrices, such as fused experts: each has its own fan-in.
        for matrix in value:
            STRATEGIES[strategy](matrix)
    else:
        STRATEGIES[strategy](value if value.ndim > 1 else value.view(1, -1))
    if isinstance(owner, nn.Embedding) and owner.padding_idx is not None:
        value[owner.padding_idx] = 0
    return value
