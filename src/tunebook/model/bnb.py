"""Imports bitsandbytes, which peft also does wherever it is installed."""

import logging
import sys


def import_bitsandbytes() -> bool:
    """Returns whether it is installed. Left to itself, on some CPUs it fetches a kernel from the hub and runs it."""
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import bitsandbytes  # noqa: F401
    except ImportError:
        return False
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
    return True
