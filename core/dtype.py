"""Picks the compute dtype."""

from contextlib import AbstractContextManager

import torch

from tunebook.core.errors import InputError, log

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}


def supports_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return device.type == "cpu" or bool(getattr(torch, device.type).is_bf16_supported())


def _cpu_emulates(dtype: torch.dtype) -> bool:
    """Without oneDNN's kernels, torch multiplies 16-bit matrices in a plain loop."""
    if dtype == torch.float32 or not torch.backends.mkldnn.is_available():
        return False
    # These are undocumented, and only decide on a hint about speed.
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return not getattr(torch.ops.mkldnn, name, lambda: True)()


def resolve_dtype(requested: str | None, device: torch.device, checkpoint: torch.dtype | None = None) -> torch.dtype:
    """The flag; else fp32 on CPU; else the checkpoint's; else bf16. fp16 stands in where a device lacks bf16."""
    dtype = _choose_dtype(requested, device, checkpoint)
    log.info("computing on %s in %s", device, str(dtype).removeprefix("torch."))
    return dtype


def _choose_dtype(requested: str | None, device: torch.device, checkpoint: torch.dtype | None) -> torch.dtype:
    if requested:
        if requested not in DTYPES:
            raise InputError(f"--dtype takes {', '.join(DTYPES)}, not {requested}")
        if DTYPES[requested] == torch.bfloat16 and not supports_bf16(device):
            raise InputError(f"--dtype {requested}: {device} has no bf16; use fp16 or fp32")
        if device.type == "cpu" and _cpu_emulates(DTYPES[requested]):
            log.warning("this CPU has no %s instructions, so --dtype fp32 may be tens of times faster", requested)
        return DTYPES[requested]
    if device.type == "cpu":
        return torch.float32
    dtype = checkpoint or torch.bfloat16
    return torch.float16 if dtype == torch.bfloat16 and not supports_bf16(device) else dtype


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Computes in `dtype` over fp32 weights. Sharded models cast their weights instead and need none of this."""
    return torch.autocast(device.type, dtype if dtype != torch.float32 else None, enabled=dtype != torch.float32)
