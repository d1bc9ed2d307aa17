"""The table of methods. To add one, write its tuner in tuners.py and give it a row here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from tunebook import InputError

from . import tuners
from .architectures import ARCHITECTURES
from .backbone import Backbone


@dataclass(frozen=True)
class Method:
    lr: float
    size: int | None = None  # the default, if it has a size
    tuner: Callable[[Backbone, list[int]], nn.Module] | None = None
    trains: tuple[str, ...] = ()  # patterns for the backbone's own weights
    includes: tuple[str, ...] = ()  # other methods that it stands for
    size_per_block: bool = True


# Tuners attach in this order: `ssf` must see LoRA's layers, and `side` must come after `ssf`.
METHODS = {
    "linear": Method(lr=1e-3),
    "full": Method(lr=1e-5, trains=("",)),
    "bitfit": Method(lr=3e-4, trains=(".bias",)),
    "adapter": Method(lr=3e-4, size=16, tuner=tuners.Adapter),
    "adaptformer": Method(lr=1e-3, size=16, tuner=tuners.AdaptFormer),
    "lora": Method(lr=3e-4, size=8, tuner=tuners.Lora),
    "prefix": Method(lr=3e-3, size=10, tuner=tuners.Prefix),
    "prompt": Method(lr=1e-3, size=10, tuner=tuners.Prompt),
    "prompt-shallow": Method(lr=1e-3, size=10, tuner=tuners.ShallowPrompt, size_per_block=False),
    "ssf": Method(lr=3e-4, tuner=tuners.Ssf),
    "side": Method(lr=1e-3, size=16, tuner=tuners.Side, size_per_block=False),
    "utuning": Method(lr=3e-4, size=10, includes=("adapter", "prefix", "prompt")),
}
DEFAULT_METHOD = "lora"
FOR_ANY_BACKBONE = ("linear", "full", "bitfit", "lora")

# The chosen methods in the table's order, each with its sizes: none, one, or one per block.
Choice = dict[str, list[int]]


def choose_methods(entries: Sequence[str], size: Sequence[int] = ()) -> Choice:
    """Reads --method and --size. An entry is `name`, `name:size` or `name:size,size,...`; `+` joins entries too."""
    chosen: Choice = {}
    for entry in "+".join(entries or [DEFAULT_METHOD]).split("+"):
        name, _, own_sizes = entry.replace("_", "-").partition(":")
        if name not in METHODS:
            raise InputError(f"--method takes {', '.join(METHODS)}; not {name}")
        method = METHODS[name]
        if own_sizes and not (method.size and all(part.isdecimal() for part in own_sizes.split(","))):
            raise InputError(
                f"--method {entry}: " + ("sizes are whole numbers" if method.size else f"{name} has no size")
            )
        sizes = [int(part) for part in own_sizes.split(",")] if own_sizes else list(size)
        sizes = (sizes or [method.size]) if method.size else []
        if sizes and (min(sizes) < 0 or not any(sizes) or (len(sizes) > 1 and not method.size_per_block)):
            allowed = "sizes of 0 or more, not all 0" if method.size_per_block else "one size of 1 or more"
            raise InputError(f"{name} takes {allowed}; it was given {sizes}")
        if repeated := chosen.keys() & (method.includes or {name}):
            raise InputError(f"--method has {repeated.pop()} twice")
        chosen |= dict.fromkeys(method.includes or [name], sizes)
    if size and not any(chosen.values()):
        raise InputError(f"--size means nothing to {', '.join(chosen)}")
    return {name: chosen[name] for name in METHODS if name in chosen}


def default_rate(choice: Choice) -> float:
    """`linear` adds nothing to another method, so it has no say in a combination."""
    return min(METHODS[name].lr for name in choice if name != "linear" or len(choice) == 1)


def require_possible(model_type: str, choice: Choice) -> None:
    needs_blocks = [name for name, sizes in choice.items() if name not in FOR_ANY_BACKBONE or len(sizes) > 1]
    if needs_blocks and model_type not in ARCHITECTURES:
        raise InputError(
            f"a model of type {model_type} takes {', '.join(FOR_ANY_BACKBONE)}, with one size for all blocks. "
            f"{needs_blocks[0]}, as given, needs one of {', '.join(ARCHITECTURES)}"
        )


def attach(backbone: Backbone, choice: Choice) -> None:
    """Builds the chosen tuners under `model.tuners`."""
    built = nn.ModuleDict()
    require_possible(backbone.model.config.model_type, choice)
    depth = len(backbone.blocks) if backbone.architecture else 1
    for name, sizes in choice.items():
        if len(sizes) not in (0, 1, depth):
            raise InputError(f"{name} has {len(sizes)} sizes, but the backbone has {depth} blocks")
        if tuner := METHODS[name].tuner:
            built[name] = tuner(backbone, sizes * depth if len(sizes) == 1 else sizes)
    backbone.model.tuners = built
