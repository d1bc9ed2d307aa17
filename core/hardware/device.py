"""Picks this rank's device."""

import os
import resource
import sys
import threading
import warnings

import torch

from tunebook.core.environment import ranks_in_node
from tunebook.core.errors import InputError
from tunebook.core.hardware import ascend, nvidia

PREFERENCE = ("npu", "cuda", "mps", "cpu")
tracing_an_accelerator = threading.Event()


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
    if device.type == "npu":
        ascend.configure()


def runs_on_cpu(tensor: torch.Tensor) -> bool:
    """For code that takes another path on a CPU. The tensors that `plan` traces may stand for an accelerator's."""
    return tensor.is_cpu and not tracing_an_accelerator.is_set()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from the host that does not wait for the device's earlier work."""
    if tracing_an_accelerator.is_set():
        return tensor.clone()
    if tensor.is_cpu and device.type in ("npu", "cuda"):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def process_group_backend(device: torch.device) -> str:
    """Always with gloo: Python objects and checkpoint plans travel on the CPU."""
    return {"npu": "cpu:gloo,npu:hccl", "cuda": "cpu:gloo,cuda:nccl"}.get(device.type, "gloo")


def peak_memory_gib(device: torch.device) -> float:
    """The most that this rank has held on an accelerator, or its peak resident memory on CPU."""
    if device.type in ("npu", "cuda"):
        return float(getattr(torch, device.type).max_memory_allocated(device)) / 2**30
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


def memory_bytes(device: torch.device) -> int:
    """All that this rank may use. On CPU, the ranks of a node share the host's."""
    if device.type in ("npu", "cuda"):
        return int(getattr(torch, device.type).get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks_in_node()
