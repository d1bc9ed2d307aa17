"""Reads a peft adapter, whichever version of transformers it was trained on.

transformers 4 had a linear layer for each matrix of each expert, and so a pair of factors for each. Those become one
pair on the fused weight: an expert's A matrices stacked, and its B matrices along the diagonal.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import nn

from tunebook.core.errors import InputError, first_few, log
from tunebook.core.files import read_versioned
from tunebook.core.model_files import PEFT_FILES
from tunebook.core.tensor_files import TensorFiles
from tunebook.model.experts import to_file_layout
from tunebook.model.lora import ADAPTER, is_lora, lora_factors, lora_layers, lora_settings, tied_names
from tunebook.model.parameters import plain_name
from tunebook.sources.adapters import ANY_VALUE, MERGE_ELSEWHERE
from tunebook.sources.models import Source
from tunebook.sources.run_files import BASE_KEY, REVISION_KEY
from tunebook.weights.layout import base_tensors, known_layouts, published_names

PEFT_PREFIX = "base_model.model."
FACTORS = (".lora_A.weight", ".lora_B.weight")
# peft takes these on trust.
KINDS: dict[str, Any] = {
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "modules_to_save": list,
    "lora_dropout": int | float,
}
# With `save_embedding_layers`, peft stores a saved module twice more, under the names inside its wrapper.
WRAPPER_PART = r"\.(original_module|modules_to_save(\.\w+)?)(?=\.\w+$)"


def stored_name(name: str) -> str:
    """The name under which overlays match: a base weight's is the same with and without adapters around it."""
    return name if is_lora(name) else plain_name(name)


@dataclass(frozen=True)
class _ExpertLayer:
    """One expert's linear layer, and its rows in that expert's part of a fused weight."""

    name: str
    expert: int
    rows: range


class AdapterFile:
    """An adapter's tensors and settings, matched with a model's names. The model need not have its adapters yet."""

    def __init__(self, folder: Path, model: nn.Module) -> None:
        self.folder, self._model, self.config = folder, model, _read_config(folder / PEFT_FILES[0])
        self._files = TensorFiles([folder / PEFT_FILES[1]])
        keys = {stored_name(key.removeprefix(PEFT_PREFIX)): key for key in self._files.tensors}
        self._keys = {name: key for name, key in keys.items() if not _is_spare_copy(name, keys)}
        if embeddings := sorted({name.partition(".lora_")[0] for name in keys if ".lora_embedding_" in name}):
            raise InputError(
                f"{folder} has LoRA on an embedding ({first_few(embeddings)}), which tunebook does not handle. "
                + MERGE_ELSEWHERE
            )

        # The model's name for a tensor, by each name that a file may have for it.
        names = [*map(stored_name, model.state_dict())]
        spellings = [*published_names(model, names).items(), *zip(names, names, strict=True)]
        self._names = {spelling.replace(f".{ADAPTER}.weight", ".weight"): name for name, spelling in spellings}
        self._placed = {self._names[name]: key for name, key in self._keys.items() if name in self._names}

        layers = sorted({name.removesuffix(end) for name in keys for end in FACTORS if name.endswith(end)})
        weights = {layer: self._names.get(f"{layer}.weight") for layer in layers}
        # By the model's name of a weight: the file's name of its layer, or of its experts' layers.
        self.layers = {weight: layer for layer, weight in weights.items() if weight}
        self.experts = _find_expert_layers(model, [layer for layer, weight in weights.items() if not weight])
        self._fused: dict[str, tuple[str, Any]] = {}  # by the name of a factor: its weight's name, and peft's layer
        for weight, layer in lora_layers(model).items():
            if weight in self.experts:
                self._fused |= dict.fromkeys(lora_factors(layer), (weight, model.get_submodule(layer)))

    def held(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the model has a name for."""
        return {name: self._files.tensors[key].shape for name, key in self._placed.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that `read` gives, by stored name. Every tensor of the file must have a place by now."""
        fused = {
            layer.name + end for weight, _ in self._fused.values() for layer in self.experts[weight] for end in FACTORS
        }
        if strangers := sorted(self._keys.keys() - self._names.keys() - fused):
            raise InputError(f"{self.folder} does not fit this model, which has no place for {first_few(strangers)}")
        shapes = self.held()
        for name, (_, wrapper) in self._fused.items():
            width = wrapper.num_experts * wrapper.r[ADAPTER]
            shapes[name] = (width, wrapper.in_features) if ".lora_A." in name else (wrapper.out_features, width)
        return shapes

    def read(self, name: str) -> torch.Tensor:
        return self._fuse(name) if name in self._fused else self._files.read(self._placed[name])

    def _fuse(self, name: str) -> torch.Tensor:
        """Experts with a lower rank, or with no adapter, are padded with zeros."""
        weight, wrapper = self._fused[name]
        is_first, count, width = ".lora_A." in name, wrapper.num_experts, wrapper.r[ADAPTER]
        fused = torch.zeros((count, width, wrapper.in_features) if is_first else (count, wrapper.out_features, width))
        used = [0] * count
        for layer in self.experts[weight]:
            rank, start = self.rank(layer.name), used[layer.expert]
            used[layer.expert] += rank
            if is_first:
                self._read_into(fused[layer.expert, start : start + rank], layer.name + FACTORS[0])
            else:
                block = fused[layer.expert, layer.rows.start : layer.rows.stop, start : start + rank]
                self._read_into(block, layer.name + FACTORS[1])
                block *= self.scale(layer.name) / wrapper.scaling[ADAPTER]
        return fused.flatten(0, 1) if is_first else to_file_layout(fused)

    def _read_into(self, block: torch.Tensor, name: str) -> None:
        if name not in self._keys:
            raise InputError(f"the adapter in {self.folder} lacks {name}")
        value = self._files.read(self._keys[name])
        if value.shape != block.shape:
            raise InputError(
                f"{self.folder} does not fit this model: {name} is {list(value.shape)}, not {list(block.shape)}"
            )
        block.copy_(value)

    def targets(self, layer: str) -> bool:
        return bool(check_target_module_exists(self.config, layer))

    def rank(self, layer: str) -> int:
        return int(self._setting(self.config.rank_pattern, layer, self.config.r))

    def alpha(self, layer: str) -> float:
        return self._setting(self.config.alpha_pattern, layer, self.config.lora_alpha)

    def scale(self, layer: str) -> float:
        return self.alpha(layer) / self.divisor(self.rank(layer))

    def divisor(self, rank: int) -> float:
        return math.sqrt(rank) if self.config.use_rslora else rank

    def _setting(self, patterns: Mapping[str, float], layer: str, default: float) -> float:
        value = patterns.get(get_pattern_key(patterns, layer), default)
        if not isinstance(value, int | float) or value <= 0:
            raise InputError(f"{self.folder / PEFT_FILES[0]} gives {layer} a rank or lora_alpha of {value!r}")
        return value


def _read_config(path: Path) -> LoraConfig:
    """The settings that say where the factors go and how they are scaled."""
    settings = {key: value for key, value in read_versioned(path).items() if value is not None}
    wanted = [key for key in settings if key in ANY_VALUE and not key.endswith("_config")]
    if odd := [key for key, kind in KINDS.items() if key in settings and not isinstance(settings[key], kind)]:
        raise InputError(f"{path} is not a valid LoRA config: {odd[0]} cannot be {settings[odd[0]]!r}")
    try:
        config = LoraConfig(**{key: settings[key] for key in wanted})
        config.target_modules = ".*" if config.target_modules == "all-linear" else config.target_modules or set()
        # A malformed expression should fail here, where the message can name the file.
        check_target_module_exists(config, "")
        get_pattern_key([*config.rank_pattern, *config.alpha_pattern], "")
    except (ValueError, TypeError, re.error) as error:
        raise InputError(f"{path} is not a valid LoRA config: {error}") from None
    return config


def _is_spare_copy(name: str, names: Collection[str]) -> bool:
    plain = re.sub(WRAPPER_PART, "", name)
    return plain != name and plain in names


def _find_expert_layers(model: nn.Module, names: Collection[str]) -> dict[str, list[_ExpertLayer]]:
    """By fused weight. These layers have the names that their matrices have in a checkpoint."""
    wanted = {f"{name}.weight": name for name in names if re.search(r"\.\d+\.\w+$", name)}
    found = defaultdict(list)
    shapes = {name: tensor.shape for name, tensor in base_tensors(model).items() if tensor.ndim == 3}
    for layout in known_layouts(model) if wanted else ():
        for weight, (_, height, width) in shapes.items():
            for piece in layout[weight]:
                if name := wanted.pop(piece.name, None):
                    expert, row = divmod(piece.start // width, height)
                    found[weight].append(_ExpertLayer(name, expert, range(row, row + piece.shape[0])))
    return dict(found)


def adapter_settings(model: Any, source: Source) -> dict[str, Any] | None:
    """peft's settings for exactly the layers that the source's adapter holds, given the model without adapters.

    The adapter's own may mean other layers by now: peft applies them to today's names, and widens their patterns.
    """
    if not (source.tuning and source.overlays and (source.overlays[-1] / PEFT_FILES[1]).is_file()):
        return source.tuning  # a checkpoint's, which come from here; or the weights were not downloaded
    adapter = AdapterFile(source.overlays[-1], model)
    config = adapter.config
    _check_whole_weights(adapter, model)
    parameters = [name for name, _ in model.named_parameters() if _ends_with(name, config.target_parameters)]
    modules = _adapted_modules(adapter, model, parameters)
    if not (modules or parameters or adapter.experts):
        adapter.shapes()  # It names the tensors that have no place.
        raise InputError(f"{adapter.folder} holds no LoRA factors")

    called = modules | {name: name for name in parameters}
    ranks = {name: adapter.rank(spelling) for name, spelling in called.items()}
    alphas = {name: adapter.alpha(spelling) for name, spelling in called.items()}
    for weight, layers in adapter.experts.items():
        by_expert: Counter[int] = Counter()
        for layer in layers:
            by_expert[layer.expert] += adapter.rank(layer.name)
        ranks[weight] = max(by_expert.values())
        alphas[weight] = max(adapter.scale(layer.name) for layer in layers) * adapter.divisor(ranks[weight])

    dropout = 0.0 if parameters or adapter.experts else config.lora_dropout
    if dropout != config.lora_dropout:
        log.info("its lora_dropout of %s is turned off: adapters on fused experts have none", config.lora_dropout)
    if config.modules_to_save:
        log.info(
            "it replaces %s, which train only if a flag such as --train-part says so", first_few(config.modules_to_save)
        )
    return lora_settings(
        r=config.r,
        lora_alpha=config.lora_alpha,
        use_rslora=config.use_rslora,
        lora_dropout=dropout,
        target_modules=[*modules],
        target_parameters=[*(config.target_parameters or ()), *sorted(adapter.experts.keys() - parameters)],
        rank_pattern=_as_patterns(ranks, config.r),
        alpha_pattern=_as_patterns(alphas, config.lora_alpha),
        modules_to_save=config.modules_to_save or None,
        **{key: source.tuning[key] for key in (BASE_KEY, REVISION_KEY, "bias", "task_type") if source.tuning.get(key)},
    )


def _adapted_modules(adapter: AdapterFile, model: Any, parameters: Collection[str]) -> dict[str, str]:
    """The model's name for each, and the name by which the adapter's settings know it."""
    modules = {}
    for weight, layer in adapter.layers.items():
        if weight not in parameters:
            name = weight.removesuffix(".weight")
            modules[name] = layer if adapter.targets(layer) else name
    spellings = [*modules.values(), *(layer.name for layers in adapter.experts.values() for layer in layers)]
    if untargeted := [name for name in spellings if not adapter.targets(name)]:
        raise InputError(
            f"{adapter.folder} holds factors for {first_few(untargeted)}, which its {PEFT_FILES[0]} does not select: "
            "see target_modules, exclude_modules and layers_to_transform"
        )

    head, listed = model.get_output_embeddings(), adapter.config.target_modules
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head]
    absent = [name for name in linear if name not in modules and adapter.targets(name)]
    if not isinstance(listed, str) and (lacking := [name for name in absent if name in listed]):
        raise InputError(f"the adapter in {adapter.folder} lacks the factors of {first_few(lacking)}")
    if absent:
        log.warning(
            "%s has no factors for %s, which its settings match; those get no adapter",
            adapter.folder,
            first_few(absent, 2),
        )
    return modules


def _check_whole_weights(adapter: AdapterFile, model: Any) -> None:
    """Saved modules are loaded in place of the base's weights, without the copies that peft would make."""
    held, tensors = adapter.held(), model.state_dict(keep_vars=True)
    vocabulary = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    for name, shape in held.items():
        if tensors[name] in vocabulary and shape[:1] != tensors[name].shape[:1]:
            raise InputError(
                f"{adapter.folder} was trained with added tokens or a resized embedding, which tunebook does not "
                f"handle: {name} is {list(shape)}, not {list(tensors[name].shape)}. {MERGE_ELSEWHERE}"
            )
    owners = [name for name, _ in model.named_modules() if _ends_with(name, adapter.config.modules_to_save)]
    saved = [name for name in tensors if name.startswith(tuple(f"{owner}." for owner in owners))]
    if lacking := [name for name in saved if name not in held]:
        raise InputError(f"the adapter in {adapter.folder} lacks {first_few(lacking)}, which modules_to_save names")
    if tied := sorted(tied_names(model).intersection(saved)):
        raise InputError(
            f"{adapter.folder} has tied weights in modules_to_save ({first_few(tied)}), which tunebook does not "
            f"handle. {MERGE_ELSEWHERE}"
        )


def _ends_with(name: str, endings: Collection[str] | None) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


def _as_patterns(values: Mapping[str, float], default: float) -> dict[str, float]:
    """One expression for each other value: peft tries every expression on every layer."""
    names = defaultdict(list)
    for name, value in values.items():
        if value != default:
            names[value].append(re.escape(name))
    return {"|".join(each): value for value, each in names.items()}
