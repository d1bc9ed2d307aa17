"""Refuses an NVIDIA host that the installed torch cannot use, and names the build that it needs."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from tunebook.core.errors import InputError

Version = tuple[int, ...]

TESTED = {"torch": "2.14.1", "torchvision": "0.29.1"}  # as in constraints/torch.txt


@dataclass(frozen=True)
class Build:
    cuda: Version  # It runs on any driver of the same major version.
    least_driver: int
    capabilities: tuple[Version, Version]


BUILDS = (Build((13, 0), 580, ((7, 5), (12, 9))), Build((12, 6), 525, ((5, 0), (9, 0))))


def refuse_idle_gpus(complaints: Sequence[str]) -> None:
    """For a job that has found no GPU, and would take the CPU unasked. `complaints` are torch's warnings meanwhile."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    complaint = next((text for text in complaints if "CUDA init" in text and "no NVIDIA driver" not in text), "")
    driver = _driver_cuda(complaint)
    if not (driver or complaint):
        return
    built = _numbers(torch.version.cuda or "")
    if driver and not built:
        cause = "the installed torch is built without CUDA"
    elif driver and driver[0] < built[0]:
        cause = f"its driver is too old: it offers CUDA {_text(driver)}, and this torch is built for {_text(built)}"
    else:
        reason = complaint.partition("(Triggered")[0].strip() or "check CUDA_VISIBLE_DEVICES"
        raise InputError(f"this host has NVIDIA GPUs, but torch sees none ({reason}). To do without, add --device cpu")
    capability = _numbers(_nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader"))
    raise InputError(
        f"this host has NVIDIA GPUs, but {cause}. To run without them, add --device cpu. {_remedy(driver, capability)}"
    )


def require_kernels(device: torch.device) -> None:
    """A build has code for some generations of GPUs. On another, it fails only after the weights have loaded."""
    major, minor = capability = torch.cuda.get_device_capability(device)
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    # Machine code runs within its generation. The driver compiles `compute` code for any later one.
    fits = [
        (int(each[2]), int(each[3])) <= capability and (each[1] == "compute" or int(each[2]) == major)
        for each in built
        if each
    ]
    if fits and not any(fits):
        raise InputError(
            f"the installed torch has no code for {torch.cuda.get_device_name(device)} (sm_{major}{minor}). "
            + _remedy(_driver_cuda(""), capability)
        )


def _remedy(driver: Version, capability: Version) -> str:
    suiting = [each for each in BUILDS if not capability or each.capabilities[0] <= capability <= each.capabilities[1]]
    if not suiting:
        return "No build that tunebook is tested with has code for this GPU"
    build = next((each for each in suiting if not driver or driver[0] >= each.cuda[0]), None)
    if not build:
        return f"To use them, upgrade the driver to {suiting[0].least_driver} or newer"
    tag = "cu{}{}".format(*build.cuda)
    command = [sys.executable, "-m", "pip", "install", *(f"{name}=={TESTED[name]}+{tag}" for name in TESTED)]
    return (
        f"This installs a build that fits:\n  {shlex.join(command)} --index-url https://download.pytorch.org/whl/{tag}"
    )


def _driver_cuda(complaint: str) -> Version:
    """The newest CUDA that the driver offers. Empty without a driver."""
    if found := re.search(r"found version (\d+)", complaint):
        return int(found[1]) // 1000, int(found[1]) % 1000 // 10
    return _numbers(_nvidia_smi().partition("CUDA Version")[2])


def _nvidia_smi(*arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=True).stdout
    return ""


def _numbers(text: str) -> Version:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else ()


def _text(version: Version) -> str:
    return ".".join(map(str, version))
