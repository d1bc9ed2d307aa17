"""What all contenders of a benchmark share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

LEARNING_RATE = 1e-5
IN_FP32 = {"dtype": "float32"}  # `from_pretrained` would keep a checkpoint's bf16

# The arguments of `transformers.Trainer` other than `args`.
TrainerParts = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    """A change to tunebook's run or to `Trainer`'s."""

    flags: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()  # functions of tunebook that then do nothing
    trainer_arguments: Mapping[str, Any] = field(default_factory=dict)
    trainer_config: Mapping[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    cudnn_attention: bool = True  # for `Trainer`; torch's default, though it is slow where lengths vary
    recompute: bool = False  # the decoder's layers, for `Trainer`
    lean_batches: bool = False  # for `Trainer`: no attention mask, and no logits before the first supervised position
    huge_pages: bool = False  # for `Trainer`
    single_views: bool = False  # for `Trainer`: the OCR model's SAM encoder takes one view at a time
    compiled_blocks: bool = False  # for `Trainer`: that encoder's, before the clock starts


@dataclass(frozen=True)
class Workload:
    recipe: str
    samples: int
    batch_size: int
    epochs: int
    # Writes `model/` and `data.jsonl` into a folder. Returns the FLOPs in products that the job cannot avoid.
    prepare: Callable[[Path, "Workload"], float]
    # The same job in plain transformers, given that folder.
    stock: Callable[[Path, Variant], TrainerParts]
    flags: tuple[str, ...]
    # The fastest settings found for `Trainer`.
    tuned_on_cpu: Variant
    tuned_on_accelerator: Variant
    techniques: Mapping[str, Variant]  # each turns one off
    # Where the timed runs cannot have equal losses, a step with these changes must.
    exact: Variant | None = None
    # What `Trainer` needs beyond its defaults to fit in 24 GB.
    default_on_cpu: Variant = field(default_factory=Variant)
    # Loading is timed apart from the steps, and the gradient norms must agree as well.
    real_size: bool = False
    # tunebook goes on for a second epoch, which is compared with its first.
    second_epoch: bool = False
    # Instead of `samples`. The first third of the steps then only warms up.
    accelerator_samples: int | None = None
    # Set by the command line.
    on_accelerator: bool = False
    shrunken: bool = False


def workers(count: int) -> dict[str, Any]:
    return {"dataloader_num_workers": count, "dataloader_persistent_workers": True}


def accumulating(batch_size: int, micro_batch_size: int) -> dict[str, int]:
    return {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": batch_size // micro_batch_size,
    }


def active_weights(module: nn.Module) -> float:
    """The matrix entries that a token is multiplied with."""

    def share(owner: Any) -> float:
        return owner.config.num_experts_per_tok / len(owner.down_proj) if hasattr(owner, "num_experts") else 1

    return sum(
        weight.numel() * (share(owner) if weight.ndim == 3 else 1)
        for owner in module.modules()
        for weight in owner.parameters(recurse=False)
        if weight.ndim > 1
    )
