"""All that an Ascend NPU needs beyond a GPU. Importing this imports neither torch nor torch_npu."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from tunebook.core.errors import InputError

DRIVER = Path("/dev/davinci_manager")
HOW_TO_INSTALL = "CANN 9.1, the CPU builds of torch 2.12.0 and torchvision 0.27.0, and torch-npu 2.12.0"


def is_installed() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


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
        remedy = "torch_npu sees none of them" if is_installed() else f"using them takes {HOW_TO_INSTALL}"
        raise InputError(f"this host has Ascend NPUs, but {remedy}. To run without them, add --device cpu")


def configure() -> None:
    npu = import_torch_npu().npu
    # Plain layouts, which sharding and checkpoints assume, and prebuilt kernels, since no two batches share a shape.
    npu.config.allow_internal_format = False
    npu.set_compile_mode(jit_compile=False)


def pop_hidden_overflow() -> bool:
    """Whether fp16 has overflowed since the last call, on an NPU before the 910B: those saturate and set a flag."""
    npu = import_torch_npu().npu
    if npu.utils.is_support_inf_nan() or not npu.get_npu_overflow_flag():
        return False
    npu.clear_npu_overflow_flag()
    return True
