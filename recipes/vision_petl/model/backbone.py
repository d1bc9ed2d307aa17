"""Loads transformers' classifier around an image model, and names the places where tuners attach."""

from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageClassification,
    PreTrainedModel,
)

from tunebook import InputError, first_few, log, read_json
from tunebook.model import set_attention
from tunebook.sources import read_config

from .architectures import ARCHITECTURES, Architecture
from .dinov3 import CLASSIFIERS
from .positions import accept_size, prepare_config

HEAD = "classifier."
LONE_ENCODERS = (
    "clip_vision_model",
    "siglip_vision_model",
)  # Their classifiers expect a checkpoint with the text encoder too.
TIMM = "timm_wrapper"
MULTI_LABEL = "multi_label_classification"  # transformers' `problem_type`


@dataclass(frozen=True)
class Backbone:
    model: PreTrainedModel

    @property
    def architecture(self) -> Architecture | None:
        return ARCHITECTURES.get(self.model.config.model_type)

    @property
    def _known(self) -> Architecture:
        return ARCHITECTURES[self.model.config.model_type]

    @property
    def body(self) -> Any:
        return self.model.get_submodule(self._known.body)

    @property
    def blocks(self) -> list[Any]:
        return list(self.body.get_submodule(self._known.blocks))

    def attention(self, block: nn.Module) -> Any:
        return block.get_submodule(self._known.attention)

    @property
    def width(self) -> int:
        return int(self.body.config.hidden_size)

    @property
    def embeddings(self) -> nn.Module:
        return self.body.get_submodule("embeddings")

    @property
    def final_norm(self) -> Any:
        return self._known.final_norm and self.body.get_submodule(self._known.final_norm)

    @property
    def head_prefixes(self) -> tuple[str, ...]:
        """How the names of the head's weights begin."""
        return getattr(self.model, "head_prefixes", (HEAD,))

    @property
    def heads(self) -> list[Any]:
        """The layers that have a row for each class. A distilled model has two."""
        return [self.model.get_submodule(prefix.removesuffix(".")) for prefix in self.head_prefixes]

    @property
    def unread(self) -> list[nn.Module]:
        names = self.architecture.unread if self.architecture else ()
        return [getattr(self.body, name) for name in names if hasattr(self.body, name)]


def describe(folder: Path) -> Any:
    """The folder's config, which must be of an image model."""
    raw = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    kind: Any = raw.get("model_type")  # timm's files have none
    read_config(folder, kind)
    if "pretrained_cfg" in raw and not find_spec("timm"):
        raise InputError(f"{folder} holds a model of timm: pip install timm")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        config = None
    if kind in LONE_ENCODERS:
        config = AutoConfig.for_model(kind.removesuffix("_vision_model"), vision_config=raw)
    if not (kind in CLASSIFIERS or type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING):
        raise InputError(f"{folder} holds a model of type {kind}, for which transformers has no image classifier")
    return config


def load_processor(folder: Path) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        raise InputError(f"{folder} has no image processor to give its normalisation; see --processor-path") from None


def own_classes(folder: Path) -> list[str] | None:
    """The classes of a checkpoint that is a classifier already."""
    config = describe(folder)
    if config.model_type == TIMM:
        has_head = read_json(folder / "config.json").get("num_classes")
    else:
        has_head = any("ForImageClassification" in name for name in config.architectures or ())
    return [name for _, name in sorted(config.id2label.items())] if has_head else None


def load_backbone(
    folder: Path, classes: list[str], attention: str, image_size: int | None = None, *, is_tuned: bool = False
) -> tuple[PreTrainedModel, list[str]]:
    """The classifier in fp32, and the backbone's weights that the checkpoint lacks.

    Its head starts at zero, unless all the checkpoint's classes are among these. If `is_tuned`, a run's head follows.
    """
    config, own = describe(folder), own_classes(folder)
    keeps_head = own is not None and (own == classes or len({*own} & {*classes}) == len(own))
    _name_classes(config, own if own and keeps_head else classes)
    prepare_config(config, image_size)
    if config.model_type in ARCHITECTURES or attention != "sdpa":  # Others use sdpa if they have it.
        set_attention(config, attention)
    else:
        config._attn_implementation = None  # The file could name a kernel on the hub, which is code.

    is_lone = read_json(folder / "config.json").get("model_type") in LONE_ENCODERS

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would report the new head as a problem.
    try:
        model, report = CLASSIFIERS.get(config.model_type, AutoModelForImageClassification).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            key_mapping={r"^(?!vision_model\.)(.+)": r"vision_model.\1"} if is_lone else None,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # On a GPU it would fetch code from the hub at step 1, and fail without a network.
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder}: its weights cannot be read ({error})") from None
    except (ImportError, TypeError) as error:
        raise InputError(f"{folder}: transformers cannot build this model with these settings ({error})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)

    head = model.head_prefixes = (HEAD,) if config.model_type in ARCHITECTURES else _find_head(model)
    if misfits := sorted(name for name, *_ in report["mismatched_keys"] if not name.startswith(head)):
        raise InputError(f"{folder}: the shapes of {first_few(misfits)} differ from what its config asks for")
    say = log.debug if is_tuned else log.info
    if own and not keeps_head:
        say("the checkpoint's head is reset, since it is for %d other classes: %s", len(own), first_few(own, 3))
    elif own and own != classes:
        say(
            "the checkpoint's head is kept, in the order of the data and with %d new class(es)", len(classes) - len(own)
        )
    if own != classes:
        arrange_head(model, own if own and keeps_head else [], classes)
    _freeze_statistics(model)
    if image_size:
        accept_size(model)
    return model, [name for name in report["missing_keys"] if keeps_head or not name.startswith(head)]


def _name_classes(config: Any, classes: list[str]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: number for number, name in enumerate(classes)}
    if config.model_type == TIMM:
        config.label_names = classes
        (config.model_args or {}).pop("num_classes", None)


def _find_head(model: PreTrainedModel) -> tuple[str, ...]:
    """Every family names it differently, but only its shape follows the number of classes."""
    config = deepcopy(model.config)
    _name_classes(config, [*map(str, range(config.num_labels + 1))])
    with torch.device("meta"):
        other = dict(type(model)(config).named_parameters())
    names = [name for name, weight in model.named_parameters() if weight.shape != other[name].shape]
    return tuple(dict.fromkeys(name.rpartition(".")[0] + "." for name in names))


def arrange_head(model: PreTrainedModel, own: list[str], classes: list[str]) -> None:
    """Gives the head, whose rows are for `own`, a row for each of `classes`. A new class's row is zero."""
    row_of = {name: row for row, name in enumerate(own)}
    kept = [row for row, name in enumerate(classes) if name in row_of]
    for head in Backbone(model).heads:
        for name, weight in [*head.named_parameters()]:
            arranged = weight.new_zeros(len(classes), *weight.shape[1:])
            arranged[kept] = weight.detach()[[row_of[classes[row]] for row in kept]]
            setattr(head, name, nn.Parameter(arranged))
        if isinstance(head, nn.Linear):
            head.out_features = len(classes)
    _name_classes(model.config, classes)
    model.num_labels = len(classes)


def _freeze_statistics(model: nn.Module) -> None:
    """In training, batch norm would move its statistics and make a sample's loss depend on its micro-batch."""

    def use_stored(norm: nn.Module, _inputs: Any) -> None:
        norm.training = False

    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
            module.register_forward_pre_hook(use_stored)
