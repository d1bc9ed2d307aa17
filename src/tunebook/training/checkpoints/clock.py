"""Says when a checkpoint is due by the clock: as often as costs a fiftieth of the time."""

from time import monotonic

SHARE_OF_TIME = 0.02
LEAST_SECONDS = 30.0
ASSUMED_BYTES_PER_SECOND = 2**30  # until a save has been timed


class SaveClock:
    def __init__(self, bytes_per_rank: int) -> None:
        self._cost, self._last = bytes_per_rank / ASSUMED_BYTES_PER_SECOND, monotonic()

    def saved(self, cost_seconds: float) -> None:
        self._cost, self._last = cost_seconds, monotonic()

    def is_due(self) -> bool:
        return monotonic() - self._last >= max(LEAST_SECONDS, self._cost / SHARE_OF_TIME)
