"""The settings that recipes share, in groups. A recipe adds its own in a subclass, and a layer takes one group."""

import math
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from tunebook.core.errors import InputError
from tunebook.core.files import make_output_folder
from tunebook.settings.marks import (
    ANY_VERB,
    COMMON,
    FROM_DATA,
    LOADING,
    PLANNING,
    READING,
    RUNNING,
    RUNNING_AND_PLAN,
    TRAINING,
    Affects,
    Group,
    UsedBy,
    effects_of,
    flag,
    marks_of,
    uses,
)

DtypeName = Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"]
EVAL_BATCH_SIZE = 8
InitStrategy = Literal[
    "zero", "uniform", "normal", "xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal", "orthogonal"
]
Schedule = Literal["cosine", "linear", "constant"]
Tracker = Literal["tensorboard", "wandb", "swanlab"]
HUB_PREFIX = "hf:/"  # hf://, once it has been a Path
COPIED_RECIPE = "a copy named "


@dataclass(frozen=True)
class Settings:
    GROUP: ClassVar[Group] = "general", ANY_VERB, Affects(0)

    config: Annotated[Path | None, COMMON] = None
    """A YAML file of these settings, or a preset's name. Flags win over it."""
    save: Annotated[Path | None, UsedBy("train", "eval", "predict", "export", "plan"), COMMON] = None
    """Where the output goes (default: under runs/). Training again with the same folder resumes."""
    seed: Annotated[int, LOADING, Affects.WEIGHTS | Affects.OUTPUTS] = 42
    """Seeds the order of the data, augmentation, dropout and new weights."""
    device: Annotated[str | None, COMMON] = None
    """npu, cuda, mps or cpu, with an optional index (default: the first of these that is there)."""
    dtype: Annotated[DtypeName | None, RUNNING_AND_PLAN, Affects.JOB | Affects.WEIGHTS | Affects.OUTPUTS, COMMON] = None
    """The compute dtype (default: fp32 on CPU; else the checkpoint's; else bf16 or fp16)."""
    # Of the settings that are marked FROM_DATA, those that no flag has given.
    left_to_data: Annotated[tuple[str, ...], UsedBy()] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        self.require_at_least(0, "seed")

    @classmethod
    def affecting(cls, effects: Affects, verb: str | None = None) -> list[str]:
        """The settings that have any of these effects, and which that verb reads."""
        names = [each.name for each in fields(cls) if effects_of(cls, each.name) & effects]
        return [name for name in names if verb is None or uses(cls, verb, name)]

    @classmethod
    def scoring(cls) -> list[str]:
        """Scores compare only where these are the same."""
        return [*cls.affecting(Affects.INHERITED, "eval"), *cls.affecting(Affects.SCORES)]

    @classmethod
    def from_data(cls) -> list[str]:
        return [each.name for each in fields(cls) if FROM_DATA in marks_of(cls, each.name)]

    @classmethod
    def before_recording(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """For a run with these settings that is older than some of today's: the values that it was trained with."""
        return {}

    def with_method_defaults(self, given: Collection[str]) -> Self:
        """Fills in the defaults that follow from other settings. `given` names those of a flag or a config file."""
        return self

    @classmethod
    def idle_by_default(cls, verb: str) -> Collection[str]:
        """The settings that this verb reads only if another one says so."""
        return ()

    def idle_in(self, verb: str) -> Collection[str]:
        return self.idle_by_default(verb)

    def values(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def deciding_outputs(self, verb: str) -> dict[str, Any]:
        """For the key of kept results: with the weights and a row, these decide what that verb computes."""
        return self.values(self.affecting(Affects.INHERITED | Affects.OUTPUTS, verb))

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

    def output_folder(self) -> Path:
        """Makes --save. Call it before the work starts, so that a wrong path costs nothing."""
        return make_output_folder(self.path("save"))


@dataclass(frozen=True)
class ModelSettings(Settings):
    GROUP = "model", ANY_VERB, Affects(0)
    # Named when --load is missing.
    USUAL_CHECKPOINTS: ClassVar[tuple[str, ...]] = ()
    # If given, a checkpoint of another `model_type`, or a quantised one, is refused before its weights download.
    MODEL_TYPES: ClassVar[tuple[str, ...]] = ()

    load: Annotated[str | None, COMMON] = None
    """A model folder, a Hugging Face id, modelscope://OWNER/NAME, an earlier run or its checkpoint, or `tiny`."""
    revision: str | None = field(default=None, kw_only=True)
    """The branch, tag or commit of the model on its hub. What you tune keeps to it."""
    processor_path: str | None = None
    """Take the tokenizer or processor from here instead of --load."""
    trust_remote_code: bool = False
    """Accepted for other trainers' command lines. A checkpoint's code is never run."""
    allow_other_base: Annotated[bool, LOADING, Affects.JOB] = False
    """Put tuned weights on their base model even though it has changed since they were trained."""
    init_strategy: Annotated[InitStrategy | None, LOADING, Affects.WEIGHTS | Affects.OUTPUTS] = None
    """How to fill weights that the checkpoint lacks or that look uninitialised (default: stop)."""
    recompute: Annotated[bool, PLANNING, Affects.JOB, COMMON] = False
    """Recompute each block's activations in the backward pass, to save memory."""
    freeze_part: Annotated[tuple[str, ...], PLANNING, Affects.WEIGHTS] = ()
    """Also freeze the parameters whose names contain one of these patterns (* and ? are wildcards)."""
    train_part: Annotated[tuple[str, ...], PLANNING, Affects.WEIGHTS] = ()
    """Train the parameters that match one of these patterns, whatever else freezes them."""

    @classmethod
    def recipe_name(cls) -> str:
        """For a run's record. Of a copy it has no path, since nothing that is loaded may choose the code."""
        package, _, name = cls.__module__.rpartition(".")[0].rpartition(".")
        if package == "tunebook.recipes":
            return name
        return f"{COPIED_RECIPE}{Path(getattr(sys.modules.get(cls.__module__), '__file__', '')).parent.name}"


@dataclass(frozen=True)
class DataSettings(Settings):
    GROUP = "data", RUNNING, Affects(0)

    data_path: Annotated[Path | None, UsedBy("train", "predict", "check", "plan"), COMMON] = None
    """The training data, or the input of `predict`: files, folders, globs, or hf://owner/name:subset:split."""
    eval_data_path: Annotated[Path | None, UsedBy("train", "eval", "check", "plan", "pairs", "review"), COMMON] = None
    """The evaluation data. Each of several is also scored under its own name."""
    # Those flags' values after the first.
    more_data_paths: Annotated[tuple[Path, ...], UsedBy()] = ()
    more_eval_data_paths: Annotated[tuple[Path, ...], UsedBy()] = ()
    data_weights: Annotated[tuple[float, ...], PLANNING, Affects.WEIGHTS] = ()
    """How often an epoch has each --data-path: 2 repeats it, and 0.5 takes a half that changes each epoch."""
    val_ratio: Annotated[float, UsedBy("train", "check", "plan", "pairs"), Affects.WEIGHTS | Affects.SCORES, COMMON] = (
        0.0
    )
    """The share of the training data to evaluate on. Rows that share an image or a passage stay together."""
    val_ratio_is_fallback: Annotated[bool, UsedBy("train", "check", "plan")] = field(default=False, kw_only=True)
    """Use --val-ratio only if no evaluation data is given, or found beside the training data."""
    allow_overlap: Annotated[bool, UsedBy("train", "check", "plan", "pairs"), Affects.WEIGHTS] = field(
        default=False, kw_only=True
    )
    """Train on rows that are evaluated on, here or in the run that --load names. The model card then says so."""
    splits: Annotated[tuple[str, ...], UsedBy("train", "eval", "check", "plan", "pairs")] = field(
        default=(), kw_only=True
    )
    """What a file, folder or split of another name is for, each as NAME=train, validation, test or skip."""
    max_samples: Annotated[int | None, READING, Affects.WEIGHTS | Affects.SCORES, COMMON] = None
    """For a quick trial: at most so many rows for training, and as many for evaluation."""
    columns: Annotated[tuple[str, ...], READING] = ()
    """Rename fields of the data, each as THEIRS=OURS."""
    ignore_fields: Annotated[tuple[str, ...], READING, Affects.OUTPUTS] = ()
    """Drop these fields of the data without a word."""
    encoding: Annotated[str | None, READING] = None
    """Of the data's text files, such as cp1252 or gbk (default: UTF-8 or UTF-16)."""
    unlabelled: Annotated[bool, UsedBy("check")] = False
    """Check --data-path as the input of `predict`, which needs no answers."""
    data_dir: Annotated[Path | None, READING] = None
    """Where relative paths in the data start (default: the data file's folder)."""
    on_bad_row: Annotated[Literal["stop", "skip"], RUNNING_AND_PLAN, COMMON] = "stop"
    """Whether an unusable row ends the job, or is listed and left out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "max_samples")
        if not 0 <= self.val_ratio < 1:
            raise InputError(f"--val-ratio must be from 0 to below 1, not {self.val_ratio}")
        if not all(0 <= weight < math.inf for weight in self.data_weights):
            raise InputError("--data-weights takes numbers of 0 or more")
        if malformed := [entry for entry in self.columns if not re.fullmatch(r"[^=]+=[^=]+", entry)]:
            raise InputError(f"--columns takes THEIRS=OURS, not {malformed[0]}")
        if malformed := [entry for entry in self.splits if not re.fullmatch(r".+=(train|validation|test|skip)", entry)]:
            raise InputError(f"--splits takes NAME=train, validation, test or skip, not {malformed[0]}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is not one that Python knows, such as cp1252 or gbk"
            ) from None

    @classmethod
    def before_recording(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().before_recording(stored) | {"allow_overlap": True}

    @property
    def data_paths(self) -> tuple[Path, ...]:
        return (self.data_path, *self.more_data_paths) if self.data_path else ()

    @property
    def eval_data_paths(self) -> tuple[Path, ...]:
        return (self.eval_data_path, *self.more_eval_data_paths) if self.eval_data_path else ()


@dataclass(frozen=True)
class ImageSettings(Settings):
    """A further base for the config of a recipe that reads images. See `with_white_level`."""

    GROUP = DataSettings.GROUP

    white_level: Annotated[int | None, READING, Affects.INPUT, FROM_DATA] = field(default=None, kw_only=True)
    """The value of white in grey images of more than 8 bits, such as 4095 for 12 (default: found in the data)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "white_level")

    @classmethod
    def before_recording(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().before_recording(stored) | {"white_level": stored.get("white_level") or 65535}


@dataclass(frozen=True)
class BatchSettings(DataSettings):
    GROUP = "batches", TRAINING, Affects.JOB
    # The most samples in a micro-batch when its size is left open.
    MICRO_BATCH_CAP: ClassVar[int] = 64
    MICRO_BATCH_CAP_ON_CPU: ClassVar[int] = 64

    train_iters: Annotated[int | None, PLANNING, Affects.WEIGHTS] = None
    """Optimizer steps. Give this or --epochs."""
    epochs: Annotated[float | None, PLANNING, Affects.WEIGHTS, COMMON] = None
    """Passes over the data, such as 3 or 0.5, when --train-iters is not given."""
    global_batch_size: Annotated[int, PLANNING, Affects.WEIGHTS, COMMON] = 8
    """Samples per optimizer step, over all ranks."""
    micro_batch_size: Annotated[int | None, PLANNING] = None
    """Samples per forward pass on one rank (None: chosen from the global batch). It changes memory, not results."""
    eval_batch_size: Annotated[int | None, RUNNING_AND_PLAN] = EVAL_BATCH_SIZE
    """Samples per rank at a time in evaluation and prediction."""
    shuffle: Annotated[bool, PLANNING, Affects.WEIGHTS] = True
    """Shuffle the samples each epoch."""
    balance: Annotated[bool, RUNNING_AND_PLAN] = True
    """Assign a step's samples to ranks by cost instead of in order."""
    num_workers: Annotated[int | None, RUNNING_AND_PLAN] = None
    """Processes per rank that prepare samples ahead of the step (default: one per spare core, from 1 to 4)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "train_iters", "global_batch_size", "micro_batch_size", "eval_batch_size")
        self.require_at_least(0, "num_workers")
        self.require_at_least(1e-6, "epochs")
        if self.train_iters and self.epochs:
            raise InputError("give --train-iters or --epochs, not both")

    def token_limit(self, *, evaluation: bool = False) -> int | None:
        """The most tokens in a micro-batch, if it is bounded by tokens."""
        return None

    @property
    def longest_sample(self) -> int | None:
        """In tokens, if training has such a limit."""
        return None

    def data_ranks(self, world_size: int) -> int:
        """How many of the ranks get different samples. The others share a neighbour's."""
        return world_size

    @property
    def most_default_workers(self) -> int:
        return 4

    def micro_batch_for(self, world_size: int, *, on_cpu: bool = False) -> int:
        """The most samples in a micro-batch on `world_size` ranks. With no limit in tokens, the batch must divide."""
        data_ranks = self.data_ranks(world_size)
        if self.token_limit():
            if self.global_batch_size < data_ranks:
                raise InputError(
                    f"--global-batch-size {self.global_batch_size} leaves some of {world_size} ranks idle. "
                    f"Raise it to at least {data_ranks}"
                )
            return self.micro_batch_size or self.global_batch_size
        if self.global_batch_size % (data_ranks * (self.micro_batch_size or 1)):
            raise InputError(
                f"--global-batch-size {self.global_batch_size} does not divide by "
                f"--micro-batch-size {self.micro_batch_size or 1} x {data_ranks} rank(s) with samples of their own"
            )
        share = self.global_batch_size // data_ranks
        cap = self.MICRO_BATCH_CAP_ON_CPU if on_cpu else self.MICRO_BATCH_CAP
        return self.micro_batch_size or max(n for n in range(1, cap + 1) if share % n == 0)


@dataclass(frozen=True)
class OptimizerSettings(Settings):
    GROUP = "optimizer", TRAINING, Affects.WEIGHTS

    lr: Annotated[float, COMMON] = 1e-5
    """The peak learning rate."""
    part_lr: tuple[str, ...] = ()
    """Other peak rates, each as PATTERN=LR. PATTERN is a group in the table of parameters, or as for --train-part."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "lr", "weight_decay", "clip_grad", "warmup_ratio")
        if self.warmup_ratio > 1:
            raise InputError(f"--warmup-ratio is a share of the steps, from 0 to 1, not {self.warmup_ratio}")
        if self.part_rates() and self.lr == 0:
            raise InputError("--part-lr needs an --lr above 0, whose schedule it follows")

    def part_rates(self) -> list[tuple[str, float]]:
        entries = [re.fullmatch(r"([^=]+)=((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)", each) for each in self.part_lr]
        if None in entries:
            raise InputError(
                f"--part-lr takes PATTERN=LR, such as lm_head=1e-5, not {self.part_lr[entries.index(None)]}"
            )
        return [(entry[1], float(entry[2])) for entry in entries if entry]


@dataclass(frozen=True)
class SavingSettings(Settings):
    GROUP = "saving and reporting", TRAINING, Affects.JOB
    # The scores that --export-best may name.
    SCORES: ClassVar[dict[str, Literal["min", "max"]]] = {}

    save_interval: Annotated[int, PLANNING] = 500
    """Steps between checkpoints. One more is kept by the clock, for 2% of the time; 0 saves only at the end."""
    save_mode: Annotated[Literal["auto", "async", "sync"], PLANNING] = "auto"
    """async copies a checkpoint to host memory and writes it while training goes on (auto: except on an NPU)."""
    keep_checkpoints: Annotated[int, PLANNING] = 2
    """How many of the newest checkpoints stay; 0 keeps all."""
    eval_interval: int = 0
    """Steps between evaluations; 0 adds none to the usual ones."""
    eval_first: bool = True
    """Evaluate before the first step, for scores to compare with."""
    export_best: Annotated[str | None, PLANNING, Affects.JOB | Affects.WEIGHTS, COMMON] = None
    """Export the evaluated step with the best value of this score, or of SOURCE/SCORE, instead of the last step."""
    patience: Annotated[int | None, Affects.JOB | Affects.WEIGHTS] = field(default=None, kw_only=True)
    """End the training after so many evaluations in a row have not bettered the score of --export-best."""
    max_shard_gib: Annotated[float, UsedBy("train", "export")] = 5.0
    """The size limit of an exported weights file."""
    stop_at_step: int | None = None
    """Save and stop after this step. The schedule stays that of the whole run."""
    stall_minutes: Annotated[float, RUNNING] = 30.0
    """End a job of several ranks when one has been frozen for this long; 0 never does."""
    report_to: tuple[Tracker, ...] = ()
    """Trackers that get the metrics too."""
    error_rates: tuple[float, ...] = (0.5, 1.0, 2.0, 5.0, 10.0)
    """In percent. For each, the report shows what share of the predictions could be accepted without review."""
    profiling: bool = False
    """Write a trace of three steps to profile/ in the run folder."""
    peak_tflops: Annotated[float | None, PLANNING] = None
    """One device's peak at this dtype, for `mfu` and a plan's hours (default: the vendor's figure for a known GPU)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "stop_at_step", "patience")
        self.require_at_least(0, "stall_minutes")
        self.require_at_least(0, "save_interval", "keep_checkpoints", "eval_interval", "max_shard_gib", "peak_tflops")
        if not all(0 <= rate <= 100 for rate in self.error_rates):
            raise InputError("--error-rates takes percentages, from 0 to 100")
        if self.export_best and not self.direction_of(self.export_best):
            raise InputError(f"--export-best takes one of {', '.join(self.directions)}, not {self.export_best}")
        if self.patience and not self.export_best:
            raise InputError(
                f"--patience needs a score to watch: add --export-best with one of {', '.join(self.directions)}"
            )

    def direction_of(self, score: str) -> Literal["min", "max"] | None:
        return self.directions.get(score.rpartition("/")[2])

    @property
    def directions(self) -> Mapping[str, Literal["min", "max"]]:
        """`SCORES`, and any that other settings add."""
        return self.SCORES

    def saves_in_background(self, device_kind: str | None) -> bool:
        return self.save_mode == "async" or (self.save_mode == "auto" and device_kind != "npu")

    @property
    def max_shard_bytes(self) -> int:
        return int(self.max_shard_gib * 2**30)


@dataclass(frozen=True)
class StorageSettings(Settings):
    GROUP = "object storage", ANY_VERB, Affects(0)

    data_url: Annotated[str | None, READING] = None
    """Download this file or folder first (obs://, s3://, any fsspec URL, or a path). Data paths then start there."""
    checkpoint_url: str | None = None
    """Download the model from here. --load, if given, is a path inside it."""
    train_url: Annotated[str | None, LOADING] = None
    """Upload checkpoints and outputs here, and resume from an earlier run that is there."""
    pre_command: str | None = None
    """A shell command for each node, after the downloads. It gets $TUNEBOOK_DATA, $TUNEBOOK_MODEL, $TUNEBOOK_SAVE."""
    post_command: str | None = None
    """A shell command for the first node, before the outputs go up."""


@dataclass(frozen=True)
class RunConfig(StorageSettings, SavingSettings, OptimizerSettings, BatchSettings, ModelSettings):
    """What every recipe has."""

    # What `eval` and `predict` write besides eval.json and predictions.jsonl, to refuse a taken name before the work.
    RESULT_FILES: ClassVar[tuple[str, ...]] = ()
    # A recipe's own verbs, each with the usual verb whose settings it takes besides those that name it.
    # One that is not here takes all. One that is like `predict` runs on every rank.
    OWN_VERBS: ClassVar[dict[str, str]] = {}

    @classmethod
    def settings_in(cls, content: dict[str, Any], path: Path) -> dict[str, Any]:
        """Of a --config file. A recipe that reads another tool's files translates them here."""
        return content

    @property
    def has_data(self) -> bool:
        return self.data_path is not None or self.data_url is not None
