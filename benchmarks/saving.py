"""How long training waits for a checkpoint of 2 GB, when it is written at once and when behind training."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from tunebook import RunConfig
from tunebook.data import Batches, Sample
from tunebook.sources import Source
from tunebook.training import TrainStep, build_optimizer, open_run

WIDTH, LAYERS = 4096, 10  # 12 bytes for each of their weights
SAVES, STEPS_BETWEEN, ROWS = 5, 6, 512


class Noise:
    fingerprint = "noise"

    def __len__(self) -> int:
        return 1

    def cost(self, index: int) -> int:
        return ROWS

    def load(self, index: int, epoch: int) -> Sample:
        return Sample(index=index, tokens=ROWS)


def measure(config: RunConfig) -> tuple[list[float], list[float]]:
    """The seconds of each wait, and of each stretch from one checkpoint to the next."""
    model, rows = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))), torch.randn(ROWS, WIDTH)
    waits, ends = [], []
    with open_run(config) as run:
        batches = Batches(Noise(), config)
        run.describe(config, Source("noise", run.folder), batches, evaluates=False)
        step = TrainStep(
            model, build_optimizer(model, config, torch.float32), config, batches.total_steps, torch.float32
        )
        for batch in batches.after(run.start(step, {"all": ("",)})):
            run.log_step(batch, step(batch, lambda _: model(rows).square().mean()))
            start = time.perf_counter()
            run.save_if_due(batch.step)
            if batch.step % STEPS_BETWEEN == 0:
                ends.append(time.perf_counter())
                waits.append(ends[-1] - start)
    return waits, torch.tensor(ends, dtype=torch.float64).diff().tolist()


def main() -> None:
    for mode in ("sync", "async"):
        with tempfile.TemporaryDirectory() as folder:
            config = RunConfig(
                save=Path(folder),
                train_iters=SAVES * STEPS_BETWEEN,
                global_batch_size=1,
                num_workers=0,
                device="cpu",
                save_interval=STEPS_BETWEEN,
                save_mode=mode,
            )
            waits, stretches = measure(config)
        print(
            f"{mode}: training waits {statistics.median(waits):.2f} s ({min(waits):.2f} to {max(waits):.2f}); "
            f"{STEPS_BETWEEN} steps and a checkpoint take {statistics.median(stretches):.1f} s"
        )


if __name__ == "__main__":
    main()
