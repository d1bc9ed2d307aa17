"""Picks this rank's device."""

import os
import warnings

import torch

from tunebook.core import ascend, nvidia
from tunebook.core.errors import InputError

PREFERENCE = ("npu", "cuda", "mps", "cpu")


def device_count(kind: str) -> int:
    """How many devices of a kind this process sees."""
    if kind == "npu" and not ascend.import_torch_npu():
        return 0
    module = getattr(torch, kind)
    return int(module.device_count()) if module.is_available() else 0


def resolve_device(requested: str | None = None, local_rank: int | None = None) -> torch.device:
    """The requested device, else the first of NPU, CUDA, MPS and CPU, indexed by the local rank."""
    with warnings.catch_warnings(record=True, action="always") as complaints:  # torch says only so why it finds no GPU.
        kind, colon, given_index = (requested or next(filter(device_count, PREFERENCE))).lower().partition(":")
        lacks_gpu = (kind == "cuda" or (kind == "cpu" and not requested)) and not device_count("cuda")
    if lacks_gpu:
        nvidia.refuse_idle_gpus([str(each.message) for each in complaints or ()])
    if kind not in PREFERENCE or (colon and not given_index.isdecimal()):
        raise InputError(f"--device takes {', '.join(PREFERENCE)}, or one with an index like cuda:1, not {requested}")
    if kind == "cpu":
        if not requested:
            ascend.refuse_idle_npus()
        return torch.device("cpu")
    if local_rank is None:
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    index = int(given_index) if colon else local_rank
    if index >= (count := device_count(kind)):
        raise InputError(f"device {kind}:{index} is not available: this process sees {count} {kind} device(s)")
    return torch.device(kind, index)


def default_device_map(device: torch.device, *, sharded: bool = False) -> str | None:
    """The `device_map` for `from_pretrained`. Pass `sharded` if the model is going to FSDP."""
    from transformers.integrations import is_deepspeed_zero3_enabled

    accelerate_shards = os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("1", "true")
    if sharded or accelerate_shards or is_deepspeed_zero3_enabled():
        return None
    alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    return "auto" if alone and device_count(device.type) > 1 else str(device)


def activate_device(device: torch.device) -> None:
    """Makes `device` the current one of its kind, and sets its backend up."""
    if device.type in ("npu", "cuda"):
        getattr(torch, device.type).set_device(device)
    if device.type == "cuda":
        nvidia.require_kernels(device)
        # It plans anew for each length that it meets, which takes hundreds of times as long as the attention itself.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # torch says this of a backward pass that starts with a product, and mends it by itself.
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
    if device.type == "npu":
        ascend.configure()
