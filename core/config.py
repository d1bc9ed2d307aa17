"""The settings that every recipe has. A recipe adds its own in a subclass."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from tunebook.core.errors import InputError
from tunebook.core.model.mesh import Mesh

Attention = Literal["auto", "eager", "sdpa", "flash_attn"]
DtypeName = Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"]
InitStrategy = Literal[
    "zero", "uniform", "normal", "xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal", "orthogonal"
]
Schedule = Literal["cosine", "linear", "constant"]
Tracker = Literal["tensorboard", "wandb", "swanlab"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class RunConfig:
    # Named when --load is missing.
    USUAL_CHECKPOINTS: ClassVar[tuple[str, ...]] = ()
    # Settings that shape a model's input: --load of an earlier run brings them along.
    INHERITED: ClassVar[tuple[str, ...]] = ()
    # The scores that --export-best may name.
    SCORES: ClassVar[dict[str, Literal["min", "max"]]] = {}
    # The most samples in a micro-batch when its size is left open.
    MICRO_BATCH_CAP: ClassVar[int] = 64
    MICRO_BATCH_CAP_ON_CPU: ClassVar[int] = 64

    config: Path | None = None
    """A YAML file of these settings. Flags win over it."""
    load: str | None = None
    """A model folder, a hub id, an earlier run or one of its checkpoints, or `tiny`."""
    save: Path | None = None
    """Where the output goes (default: under runs/). Training again with the same folder resumes."""
    data_path: Path | None = None
    """The training data, or the input of `predict`."""
    eval_data_path: Path | None = None
    """The evaluation data."""
    data_dir: Path | None = None
    """Where relative paths in the data start (default: the data file's folder)."""
    processor_path: str | None = None
    """Take the tokenizer or processor from here instead of --load."""
    trust_remote_code: bool = False
    """Accepted for other trainers' command lines. A checkpoint's code is never run."""
    on_bad_row: Literal["stop", "skip"] = "stop"
    """Whether an unusable row ends the job, or is listed and left out."""

    data_url: str | None = None
    """Download this file or folder first (obs://, s3://, any fsspec URL, or a path). Data paths then start there."""
    checkpoint_url: str | None = None
    """Download the model from here. --load, if given, is a path inside it."""
    train_url: str | None = None
    """Upload checkpoints and outputs here, and resume from an earlier run that is there."""
    pre_command: str | None = None
    """A shell command for each node, after the downloads. It gets $TUNEBOOK_DATA, $TUNEBOOK_MODEL, $TUNEBOOK_SAVE."""
    post_command: str | None = None
    """A shell command for the first node, before the outputs go up."""

    train_iters: int | None = None
    """Optimizer steps. Give this or --epochs."""
    epochs: int | None = None
    """Passes over the data, when --train-iters is not given."""
    global_batch_size: int = 8
    """Samples per optimizer step, over all ranks."""
    micro_batch_size: int | None = None
    """Samples per forward pass on one rank (None: chosen from the global batch). It changes memory, not results."""
    eval_batch_size: int = 8
    """Samples per rank at a time in evaluation and prediction."""
    shuffle: bool = True
    """Shuffle the samples each epoch."""
    balance: bool = True
    """Deal a step's samples to ranks by cost instead of in order."""
    num_workers: int | None = None
    """Processes per rank that prepare samples ahead of the step (default: one per spare core, from 1 to 4)."""
    seed: int = 42
    """Seeds the order of the data, augmentation, dropout and new weights."""

    lr: float = 1e-5
    """The peak learning rate."""
    lr_schedule: Schedule = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_ratio: float = 0.1
    """The share of the steps over which the learning rate rises."""
    weight_decay: float = 0.0
    """AdamW's decay. Norms and biases get none."""
    clip_grad: float = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    on_non_finite: Literal["stop", "skip"] = "stop"
    """Whether a NaN or infinite gradient ends the run, or the step is counted and skipped."""

    device: str | None = None
    """npu, cuda, mps or cpu, with an optional index (default: the first of these that is there)."""
    dtype: DtypeName | None = None
    """The compute dtype (default: fp32 on CPU; else the checkpoint's; else bf16 or fp16)."""
    init_strategy: InitStrategy | None = None
    """How to fill weights that the checkpoint lacks or that look uninitialised (default: stop)."""
    recompute: bool = False
    """Recompute each block's activations in the backward pass, to save memory."""
    freeze_part: tuple[str, ...] = ()
    """Also freeze the parameters whose names contain one of these patterns (* and ? are wildcards)."""
    train_part: tuple[str, ...] = ()
    """Train the parameters that match one of these patterns, whatever else freezes them."""

    save_interval: int = 500
    """Steps between checkpoints; 0 saves only at the end."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay; 0 keeps all."""
    eval_interval: int = 0
    """Steps between evaluations; 0 adds none to the usual ones."""
    eval_first: bool = True
    """Evaluate before the first step, for scores to compare with."""
    export_best: str | None = None
    """Export the evaluated step with the best value of this score instead of the last step."""
    max_shard_gib: float = 5.0
    """The size limit of an exported weights file."""
    stop_at_step: int | None = None
    """Save and stop after this step. The schedule stays that of the whole run."""
    report_to: tuple[Tracker, ...] = ()
    """Trackers that get the metrics too."""
    profiling: bool = False
    """Write a trace of three steps to profile/ in the run folder."""

    def __post_init__(self) -> None:
        self.require_at_least(1, "train_iters", "epochs", "stop_at_step")
        self.require_at_least(1, "global_batch_size", "micro_batch_size", "eval_batch_size")
        self.require_at_least(0, "lr", "weight_decay", "clip_grad", "warmup_ratio", "num_workers", "seed")
        self.require_at_least(0, "save_interval", "keep_checkpoints", "eval_interval", "max_shard_gib")
        if self.warmup_ratio > 1:
            raise InputError(f"--warmup-ratio is a share of the steps, from 0 to 1, not {self.warmup_ratio}")
        if self.train_iters and self.epochs:
            raise InputError("give --train-iters or --epochs, not both")
        if self.export_best and self.export_best not in self.SCORES:
            raise InputError(f"--export-best takes one of {', '.join(self.SCORES)}, not {self.export_best}")

    @property
    def has_data(self) -> bool:
        return self.data_path is not None or self.data_url is not None

    @property
    def max_shard_bytes(self) -> int:
        return int(self.max_shard_gib * 2**30)

    def require_at_least(self, minimum: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and value >= minimum):
                raise InputError(f"{flag(name)} must be at least {minimum}, not {value}")

    def path(self, name: str) -> Path:
        """The value of a path setting that the current verb cannot do without."""
        value: Path | None = getattr(self, name)
        if value is None:
            raise InputError(f"{flag(name)} is needed here")
        return value

    def micro_batch_for(self, world_size: int, *, on_cpu: bool = False) -> int:
        """The micro-batch size on `world_size` ranks. A global batch that does not divide is an error."""
        if self.global_batch_size % (world_size * (self.micro_batch_size or 1)):
            raise InputError(
                f"--global-batch-size {self.global_batch_size} does not divide by "
                f"--micro-batch-size {self.micro_batch_size or 1} x {world_size} rank(s)"
            )
        share = self.global_batch_size // world_size
        cap = self.MICRO_BATCH_CAP_ON_CPU if on_cpu else self.MICRO_BATCH_CAP
        return self.micro_batch_size or max(n for n in range(1, cap + 1) if share % n == 0)


@dataclass(frozen=True)
class LanguageConfig(RunConfig):
    """What the recipes for sharded, text-writing models add."""

    micro_batch_size: int | None = 1
    """Samples per forward pass on one rank (None: chosen from the global batch). It changes memory, not results."""
    seq_length: int = 4096
    """The most tokens in a training sample. Longer ones are cut, and counted in the log."""
    max_new_tokens: int = 512
    """The most tokens to generate for an answer."""
    attn_impl: Attention = "auto"
    """The attention kernel (auto: flash_attn on a GPU where it is installed, else sdpa)."""
    fused_ops: bool = True
    """On an NPU, use its fused operators for experts, RMSNorm, rotary and packed attention."""
    cache_vision: bool = False
    """Run a frozen vision tower once per picture, before step 1, and keep its output on disk."""
    cache_gib: float = 100.0
    """The size limit for --cache-vision."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank instead of the decoder's own weights; 0 for none."""
    lora_alpha: float | None = None
    """LoRA's update is scaled by alpha / rank (default: twice the rank)."""
    merge: bool = False
    """For `export`: fold the adapters into the base model's weights."""

    shard_size: int | None = None
    """Ranks that share one copy of the model; the groups replicate it (default: all). Usually a node's devices."""
    ep_size: int = 1
    """Ranks that divide each layer's experts between them, and exchange tokens instead of weights."""
    cpu_offload: bool = False
    """Keep the shards, their gradients and the optimizer on the host."""
    reshard_after_forward: bool = True
    """Free each layer's gathered weights after its forward pass, and gather them again for the backward."""
    prefetch: int = 0
    """Gather this many layers ahead; 0 leaves it to FSDP2, which overlaps one."""

    world_size: int | None = None
    """For `plan`: the number of devices."""
    device_memory_gib: float | None = None
    """For `plan`: the memory of each."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(2, "seq_length")
        self.require_at_least(1, "max_new_tokens")
        self.require_at_least(0, "lora_rank", "lora_alpha", "prefetch", "device_memory_gib", "cache_gib")
        self.require_at_least(1, "shard_size", "ep_size", "world_size")

    def mesh(self, world_size: int) -> Mesh:
        return Mesh(
            world_size,
            self.shard_size or world_size,
            self.ep_size,
            self.cpu_offload,
            self.reshard_after_forward,
            self.prefetch,
        )
