"""Tells a peft adapter's folder from a model's, and refuses what we would not compute as peft does.

The lists here name what is known to be right, so a setting that peft gains later is refused too.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError, first_few
from tunebook.core.files import read_json
from tunebook.core.model_files import PEFT_FILES

ANY_VALUE = {
    # Applied as peft applies them.
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "modules_to_save"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "peft_type"),
    # These leave a trained adapter's results alone, or matter only together with something that is refused.
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "fan_in_fan_out", "ensure_weight_tying"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),
}
SOME_VALUES: dict[str, tuple[object, ...]] = {
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),  # They leave the base as it is.
    "bias": ("none", "all", "lora_only"),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"),
}
MERGE_ELSEWHERE = "Merge the adapter with the tool that trained it, and --load the merged model"
ADVICE = {
    "init_lora_weights": "Such an initialisation changes the base weights. Convert the adapter to plain LoRA with "
    "`path_initial_model_for_weight_conversion` in peft's `save_pretrained`, or merge it in peft",
}

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# The adapter itself, and the state that trainers keep beside it to resume from.
USUAL_STEMS = r"adapter_model|training_args|pytorch_model_fsdp|(optimizer|scheduler|scaler|rng_state).*"


def has_model_weights(folder: Path) -> bool:
    whole_or_part = r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    names = [path.name for path in folder.glob("*model*")]
    return (folder / "config.json").is_file() and any(re.fullmatch(whole_or_part, name) for name in names)


def refuse_adapter_beside_model(folder: Path) -> None:
    if (folder / PEFT_FILES[0]).is_file() and has_model_weights(folder):
        raise InputError(
            f"{folder} holds both a model and an adapter ({PEFT_FILES[0]}), and the model may or may not have the "
            "adapter merged in. Move the adapter_* files to a folder of their own, and --load the one that you mean"
        )


def unhandled_settings(settings: Mapping[str, Any]) -> list[str]:
    # peft reads an empty nested config as "on, with the defaults".
    turned_on = [key for key, value in settings.items() if value or (value == {} and key.endswith("_config"))]
    return [key for key in turned_on if key not in ANY_VALUE and settings[key] not in SOME_VALUES.get(key, ())]


def check_adapter(folder: Path, settings: Mapping[str, Any], *, weights: bool) -> None:
    """What can be told without the model, and so before the base is downloaded."""
    description, tensors = (folder / name for name in PEFT_FILES)
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"{folder} is not a LoRA adapter: its peft_type is {kind}. {MERGE_ELSEWHERE}")
    if unhandled := unhandled_settings(settings):
        named = ", ".join(f"{key} to {json.dumps(settings[key]):.60}" for key in unhandled)
        advice = ADVICE.get(unhandled[0], MERGE_ELSEWHERE)
        raise InputError(f"{description} sets {named}, which tunebook does not handle. {advice}")

    files = sorted(path for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES and path.name[0] != ".")
    if others := [path.name for path in files if not re.fullmatch(USUAL_STEMS, path.stem)]:
        raise InputError(
            f"{folder} holds {first_few(others)} beside the adapter, and tunebook would not load those weights. "
            f"{MERGE_ELSEWHERE}. If they are no part of the adapter, move them away"
        )
    if weights and not tensors.is_file():
        raise InputError(
            f"{folder} has no {tensors.name}. tunebook does not read adapter_model.bin: "
            "load such an adapter in peft, and save it again with `save_pretrained`"
        )


def check_added_tokens(adapter: Path, base: Path) -> None:
    """New tokens may fit into an embedding's spare rows. The base's tokenizer would then spell them out unnoticed."""
    added = _added_tokens(adapter)
    if added and (new := sorted(added - _added_tokens(base))):
        raise InputError(
            f"the tokenizer in {adapter} has added tokens that the base model's lacks: {first_few(new)}. "
            "Name the folder of the tokenizer to use with --processor-path"
        )


def _added_tokens(folder: Path) -> set[str]:
    def read(name: str, key: str) -> Any:
        return (read_json(folder / name).get(key) if (folder / name).is_file() else None) or {}

    entries = [*read("tokenizer.json", "added_tokens"), *read("tokenizer_config.json", "added_tokens_decoder").values()]
    return {entry["content"] for entry in entries}
