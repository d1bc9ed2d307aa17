"""Random state as a function of the seed and a position, so that none of it needs saving."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tunebook.core.files import digest


def derive_seed(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seeds torch's CPU generator inside the block and restores it afterwards."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(derive_seed(*parts))
    try:
        yield
    finally:
        torch.set_rng_state(state)
