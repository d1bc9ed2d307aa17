"""Rounds trained weights to 16 bits without losing what they have learned."""

import math

import numpy as np
import torch

VALUES_AT_ONCE = 2**22


def round_stochastically(value: torch.Tensor, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Goes up or down in proportion to the distance, so that the mean is kept. A value that `dtype` has stays as it is.

    Rounding to the nearest would delete every update that is under half a step of `dtype`, which most are.
    """
    if value.dtype != torch.float32 or dtype not in (torch.bfloat16, torch.float16):
        return value.to(dtype)
    step = 2 ** round(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))  # in the last bits of fp32
    generator, rounded = np.random.PCG64(seed), torch.empty(value.numel(), dtype=dtype)
    for part, result in zip(value.flatten().split(VALUES_AT_ONCE), rounded.split(VALUES_AT_ONCE), strict=True):
        noise = generator.random_raw(math.ceil(len(part) / 4)).view(np.uint16)[: len(part)] & (step - 1)
        bits = part.view(torch.int32) + torch.from_numpy(noise.astype(np.int32))
        result.copy_(bits.bitwise_and_(-step).view(torch.float32))
    return rounded.view(value.shape)
