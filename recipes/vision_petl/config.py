"""This recipe's settings, on top of the common ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from tunebook import COMMON, FROM_DATA, Affects, ImageSettings, InputError, RunConfig, UsedBy, log

DEFAULT_EPOCHS, LEAST_DEFAULT_STEPS = 10, 50
NONE_OF_THESE = "none of these"
TRAINING = UsedBy("train")
RUNNING = UsedBy("train", "eval", "predict")
AUGMENTING = UsedBy("train", "check")
READING = UsedBy(*RUNNING.verbs, "check")
COMPARING = UsedBy("compare")
ONE_LABEL_SCORES, MULTI_LABEL_SCORES = ("top1", "top5", "mean_class_top1"), ("map", "micro_f1", "exact_match")


@dataclass(frozen=True)
class Patterns:
    backbone: tuple[str, ...] = ()
    """Parts of parameter names in the backbone and its tuners; the empty string matches all."""
    head: tuple[str, ...] = ()
    """Parts of parameter names in the classifier."""


@dataclass(frozen=True)
class FreezeConfig:
    freeze_part: Patterns = field(default_factory=Patterns)
    train_part: Patterns = field(default_factory=Patterns)


@dataclass(frozen=True)
class Config(ImageSettings, RunConfig):
    USUAL_CHECKPOINTS = ("facebook/dinov2-small", "google/vit-base-patch16-224-in21k")
    RESULT_FILES = ("per_class.json", "confusion.json")
    SCORES: ClassVar = {**dict.fromkeys((*ONE_LABEL_SCORES, "macro_f1", *MULTI_LABEL_SCORES), "max"), "loss": "min"}
    OWN_VERBS: ClassVar = {"compare": "train"}
    MICRO_BATCH_CAP_ON_CPU = 4  # more is hardly faster there, and takes much more memory

    save: Annotated[Path | None, UsedBy("train", "eval", "predict", "export", "check")] = None
    """Where the output goes (default: under runs/). Training again with the same folder resumes."""
    method: Annotated[tuple[str, ...], TRAINING, Affects.WEIGHTS, COMMON] = ()
    """linear, full, bitfit, adapter, adaptformer, lora (the default), prefix, prompt, prompt-shallow, ssf, side or
    utuning. Several combine, each with an optional size: `lora:4 adapter:8`. `compare` runs each on its own."""
    size: Annotated[tuple[int, ...], TRAINING, Affects.WEIGHTS] = ()
    """The rank, width or length: one for all blocks, or one per block, where 0 leaves that block alone."""
    freeze_cfg: Annotated[FreezeConfig, TRAINING] = field(default_factory=FreezeConfig)
    """Freezing by backbone and head, on top of the method's own choice. Training wins over freezing."""

    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate (default: the method's own, or the lowest of several; for `linear`, as --head-lr)."""
    head_lr: Annotated[float | None, TRAINING, Affects.WEIGHTS] = None
    """The classifier's peak learning rate (default: by the size of the features; for `linear`, --lr if given)."""
    fit_head: Annotated[bool, TRAINING, Affects.WEIGHTS] = True
    """Start a new head from a logistic regression on the features, and not from zero."""
    epochs: float | None = None
    """Passes over the data, such as 3 or 0.5, when --train-iters is not given (default: 10, or 50 steps if more)."""
    global_batch_size: int = 32
    """Samples per optimizer step, over all ranks."""
    eval_batch_size: int = 32
    """Samples per rank at a time in evaluation and prediction."""
    weight_decay: float = 1e-4
    """AdamW's decay. Norms and biases get none."""
    attn_impl: Annotated[Literal["eager", "sdpa"], RUNNING, Affects.JOB] = "sdpa"
    """The attention kernel."""
    augment: Annotated[bool, AUGMENTING, Affects.WEIGHTS] = True
    """Let --crop-scale and --mirror change the training images."""
    eval_each_epoch: Annotated[bool, TRAINING] = True
    """Evaluate after every epoch, not only the last."""
    eval_first: bool = False
    """Evaluate before the first step. A new classifier scores at chance."""

    val_ratio: float = 0.2
    """The share of each class to hold out, when the data brings no evaluation split; 0 holds out nothing."""
    samples_per_class: Annotated[int | None, TRAINING, Affects.WEIGHTS] = None
    """Train on at most this many images of each class, chosen by the seed."""
    cache_gib: Annotated[float, TRAINING, Affects.JOB] = 20.0
    """The size limit for cached features of a frozen backbone; 0 turns the cache off."""

    images: Annotated[tuple[Path, ...], UsedBy("predict", "check"), COMMON] = ()
    """Images or folders of them, instead of --data-path."""
    top_k: Annotated[int, RUNNING] = 5
    """How many classes each prediction lists."""
    merge: Annotated[bool, UsedBy("export"), Affects.JOB, COMMON] = False
    """Fold the tuned weights into a plain transformers classifier."""

    export_format: Annotated[Literal["same", "peft", "onnx"], UsedBy("export"), COMMON] = "same"
    """peft: a LoRA adapter with the head. onnx: the whole classifier, with any method."""

    image_size: Annotated[int | None, READING, Affects.INPUT, COMMON] = None
    """The side of the square that the model sees, in pixels (default: the backbone's own)."""
    whole_image: Annotated[bool, READING, Affects.INPUT, COMMON, FROM_DATA] = True
    """Squeeze the whole image into the square. Without it, most backbones crop the centre."""
    mirror: Annotated[bool, AUGMENTING, Affects.INPUT, COMMON, FROM_DATA] = False
    """Mirror half of the training images, if left and right do not matter."""
    crop_scale: Annotated[tuple[float, ...], AUGMENTING, Affects.INPUT] = ()
    """The least share of a training image's area that a random crop keeps, and optionally the most. 1 turns the
    crops off (default: 1; with --no-whole-image, 0.5)."""

    multi_label: Annotated[bool, READING, Affects.INPUT, COMMON] = False
    """An image has any number of classes, and the model says yes or no to each."""
    threshold: Annotated[float, RUNNING, Affects.ANSWERS] = 0.5
    """With --multi-label, the least probability at which a class is predicted."""
    thresholds: Annotated[Path | None, UsedBy("eval", "predict")] = None
    """A JSON file with a threshold for each class, such as an evaluation's per_class.json."""
    reject: Annotated[bool, READING, Affects.ANSWERS, COMMON] = False
    """Answer "none of these" below the confidence that 95% of the right answers on the validation data reach."""
    reject_threshold: Annotated[float | None, RUNNING, Affects.ANSWERS] = None
    """With --reject, another least confidence."""
    similar_labels: Annotated[Literal["stop", "merge", "keep"], READING, Affects.INPUT, FROM_DATA] = "stop"
    """Whether labels such as Cat and cat, or t-shirt and tshirt, are an error, one class, or two."""
    class_weights: Annotated[Literal["none", "balanced"], TRAINING, Affects.WEIGHTS] = "none"
    """balanced: in the loss, a rare class counts as much as a common one."""

    validate: Annotated[bool, TRAINING, Affects.SCORES] = False
    """To choose settings: hold out a fifth of the training images, and score on those instead."""
    subset_seed: Annotated[int | None, TRAINING] = None
    """The seed that chooses --samples-per-class (default: --seed)."""
    lrs: Annotated[tuple[float, ...], COMPARING, COMMON] = ()
    """Learning rates to try with --validate. Each method then trains with its best one."""
    seeds: Annotated[tuple[int, ...], COMPARING, COMMON] = ()
    """Train each method once with each of these seeds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "samples_per_class", "top_k", "image_size")
        self.require_at_least(0, "head_lr", "cache_gib")
        if len(self.crop_scale) > 2 or not 0 < self.crop_area[0] <= self.crop_area[1] <= 1:
            raise InputError("--crop-scale takes the least share of the area and optionally the most, such as 0.8 1")
        if not 0 < self.threshold < 1:
            raise InputError(f"--threshold is a probability between 0 and 1, not {self.threshold}")
        if self.reject and self.multi_label:
            raise InputError("--reject is for one class to an image. With --multi-label, an image may get no class")
        if self.reject_threshold is not None and not 0 <= self.reject_threshold <= 1:
            raise InputError(f"--reject-threshold is a confidence from 0 to 1, not {self.reject_threshold}")
        if self.merge and self.export_format != "same":
            raise InputError(f"--merge and --export-format {self.export_format} are two exports; ask for one")
        if self.lrs and (self.lr is not None or not min(self.lrs) > 0):
            raise InputError("--lrs takes rates above 0, and takes the place of --lr")

    @property
    def crop_area(self) -> tuple[float, float]:
        shares = [*(self.crop_scale or (1.0 if self.whole_image else 0.5,)), 1.0]
        return shares[0], shares[1]

    @property
    def augments(self) -> bool:
        return self.augment and (self.mirror or self.crop_area[0] < 1)

    @classmethod
    def before_recording(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        earlier = {"whole_image": False, "mirror": True, "fit_head": False, "similar_labels": "keep"}
        return super().before_recording(stored) | {name: earlier[name] for name in earlier if name not in stored}

    @classmethod
    def settings_in(cls, content: dict[str, Any], path: Path) -> dict[str, Any]:
        """ModelScope's configuration.json gives its freeze_cfg."""
        if not isinstance(model := content.get("model"), dict):
            return content
        if "freeze_cfg" not in model:
            raise InputError(f"{path} is ModelScope's, and has no model.freeze_cfg, which is all that is read of it")
        log.warning("%s is ModelScope's: only its model.freeze_cfg is read. Give --method and the rest as flags", path)
        return {"freeze_cfg": model["freeze_cfg"]}
