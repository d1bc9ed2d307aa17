"""What a device's matrix units can do, for `mfu`."""

import torch

# The vendor's TFLOP/s for dense 16-bit products. The first entry whose words are all in the device's name counts.
HALF_PRECISION_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H20": 148,
    "B200": 2250,
    "A100": 312,
    "A800": 312,
    "A10": 125,
    "L40S": 362,
    "L20": 119.5,
    "L4": 121,
    "T4": 65,
}


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype.itemsize != 2:
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    known = (tflops for name, tflops in HALF_PRECISION_TFLOPS.items() if words.issuperset(name.split()))
    return None if "MIG" in words else next(known, None)
