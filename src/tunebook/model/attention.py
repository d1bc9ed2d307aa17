"""Chooses the attention kernel."""

from collections.abc import Iterator

import torch
from transformers import PreTrainedConfig
from transformers.utils import is_flash_attn_2_available

from tunebook.core.errors import InputError

ATTENTION_NAMES = {
    "eager": "eager",
    "sdpa": "sdpa",
    "flash_attn": "flash_attention_2",
    "flash_attention_2": "flash_attention_2",
}
LEGACY_ATTENTION_KEYS = ("attn_implementation", "llm_attn_implementation")
LEGACY_FLASH_KEYS = ("use_flash_attn", "_flash_attn_2_enabled", "use_flash_attention_2")


def set_attention(config: PreTrainedConfig, implementation: str) -> None:
    """Chooses eager, sdpa or flash_attn on a config and all configs inside it, before the model is built."""
    if implementation not in ATTENTION_NAMES:
        raise InputError(f"--attn-impl takes eager, sdpa or flash_attn, not {implementation}")
    name = ATTENTION_NAMES[implementation]
    for nested in nested_configs(config):
        nested._attn_implementation = name
        for key in LEGACY_ATTENTION_KEYS:
            if hasattr(nested, key):
                setattr(nested, key, name)
        for key in LEGACY_FLASH_KEYS:
            if hasattr(nested, key):
                setattr(nested, key, name == "flash_attention_2")


def resolve_attention(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """`auto` is flash attention on a GPU that can run it, else sdpa. A request that cannot work stops now."""
    if requested == "auto":
        is_possible = device.type == "cuda" and dtype != torch.float32 and is_flash_attn_2_available()
        return "flash_attn" if is_possible and torch.cuda.get_device_capability(device) >= (8, 0) else "sdpa"
    if requested == "flash_attn" and not (
        device.type == "npu" or (device.type == "cuda" and is_flash_attn_2_available())
    ):
        raise InputError("--attn-impl flash_attn needs an NPU, or a CUDA GPU and the flash-attn package")
    if requested == "flash_attn" and dtype == torch.float32:
        raise InputError("--attn-impl flash_attn needs --dtype bf16 or fp16")
    return requested


def nested_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from nested_configs(value)
