"""Several ranks, and their devices. Names load on first use: torch_npu must be checked before torch is imported."""

from typing import TYPE_CHECKING

from tunebook.core.lazy import on_first_use

if TYPE_CHECKING:
    from tunebook.core.ascend import ascend_host
    from tunebook.core.device import default_device_map
    from tunebook.hardware import ranks
    from tunebook.hardware.attention import attend_in_strips, suits_strips
    from tunebook.hardware.memory import runs_on_cpu, to_device
    from tunebook.hardware.products import use_fastest_products

__all__ = [
    "ranks", "ascend_host", "default_device_map", "runs_on_cpu", "to_device", "use_fastest_products",
    "attend_in_strips", "suits_strips",
]  # fmt: skip
__getattr__ = on_first_use(__name__)
