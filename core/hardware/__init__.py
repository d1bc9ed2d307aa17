"""Devices, dtypes and ranks. Names load on first use, since torch_npu must be checked before torch is imported."""

from typing import TYPE_CHECKING

from tunebook.core.lazy import on_first_use

if TYPE_CHECKING:
    from tunebook.core.hardware import ranks
    from tunebook.core.hardware.ascend import ascend_host
    from tunebook.core.hardware.device import default_device_map, runs_on_cpu, to_device

__all__ = ["ranks", "ascend_host", "default_device_map", "runs_on_cpu", "to_device"]
__getattr__ = on_first_use(
    __name__, ranks="ranks", ascend_host="ascend", default_device_map="device", runs_on_cpu="device", to_device="device"
)
