"""All that an Ascend NPU needs beyond a GPU. Importing this imports neither torch nor torch_npu."""

import importlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError, log

DRIVER = Path("/dev/davinci_manager")
ENVIRONMENT_SCRIPT = Path(__file__).with_suffix(".sh")
RESTARTED = "TUNEBOOK_ASCEND_READY"
CANN_IMPORTS = ("decorator", "attrs", "scipy")  # Without them its compiler fails with error 500001.


@dataclass(frozen=True)
class AscendHost:
    chip: str
    is_first_generation: bool  # before the 910B: no bf16, no routing operators and no bicubic sampling
    cann: str

    def cann_is_before(self, *numbers: int) -> bool:
        """torch_npu cannot tell the version of an old CANN."""
        return tuple(map(int, re.findall(r"\d+", self.cann)[: len(numbers)])) < numbers


def is_installed() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def restart_with_cann(arguments: list[str]) -> None:
    """With torch_npu installed, starts `tunebook` anew under ascend.sh: a process cannot change its library path."""
    if is_installed() and RESTARTED not in os.environ:
        shell = ["bash", "-c", 'source "$0"; exec "$@"', str(ENVIRONMENT_SCRIPT)]
        os.execvpe("bash", [*shell, sys.executable, "-P", "-m", "tunebook", *arguments], os.environ | {RESTARTED: "1"})


def import_torch_npu() -> Any:
    """The module, or None. Call this before anything imports torch, which fails obscurely beside a broken torch_npu."""
    if not is_installed():
        return None
    try:
        importlib.import_module("torch")
        return importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        reason = str(cause).strip().partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"torch_npu is installed but does not load ({reason}): on an Ascend host it needs CANN's set_env.sh "
            "sourced and the CPU build of its own torch version; anywhere else, `pip uninstall torch-npu`"
        ) from None


def refuse_idle_npus() -> None:
    """For a job that is about to fall back on the CPU unasked."""
    if DRIVER.exists():
        remedy = "torch_npu sees none of them" if is_installed() else "torch-npu is not installed (see docs/devices.md)"
        raise InputError(f"this host has Ascend NPUs, but {remedy}. To run without them, add --device cpu")


@cache
def ascend_host() -> AscendHost:
    """Only for a process that runs on an NPU. The first call says what the host lacks."""
    npu = import_torch_npu().npu
    # Older releases of torch_npu cannot ask.
    cann = npu.utils.get_cann_version() if hasattr(npu.utils, "get_cann_version") else ""
    host = AscendHost(npu.get_device_name(), not npu.is_bf16_supported(), cann or "unknown")
    log.info("%s with CANN %s", host.chip, host.cann)
    if "310" in host.chip:
        log.warning("%s is made for inference, and lacks operators that training needs", host.chip)
    elif host.is_first_generation:
        log.warning("%s is older than the 910B, so it runs without bf16 and without the fused operators", host.chip)
    if host.cann_is_before(9, 1):
        log.warning("tunebook is written for CANN 9.1 or newer. Run `tunebook doctor` before you rely on this one")
    if missing := [name for name in CANN_IMPORTS if not importlib.util.find_spec(name)]:
        log.warning("CANN's compiler will fail with error 500001 until you `pip install %s`", " ".join(missing))
    return host


def configure() -> None:
    npu = import_torch_npu().npu
    # Plain layouts, which sharding and checkpoints assume, and prebuilt kernels, since no two batches share a shape.
    npu.config.allow_internal_format = False
    npu.set_compile_mode(jit_compile=False)
    ascend_host()


def pop_hidden_overflow() -> bool:
    """Whether fp16 has overflowed since the last call, on an NPU before the 910B: those saturate and set a flag."""
    npu = import_torch_npu().npu
    if npu.utils.is_support_inf_nan() or not npu.get_npu_overflow_flag():
        return False
    npu.clear_npu_overflow_flag()
    return True
