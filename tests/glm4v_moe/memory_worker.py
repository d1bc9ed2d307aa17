"""Loads, saves and exports on each rank, and writes down how far its private memory rose in each phase."""

import json
import re
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from tunebook.core.shards import local_part
from tunebook.hardware import ranks
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.export import export, run_export
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources.models import find_source
from tunebook.training.checkpoints.state import Checkpoints
from tunebook.training.step import TrainStep, build_optimizer
from tunebook.weights.export import Tuned

peaks = {}


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def measuring(phase, baseline):
    done = threading.Event()

    def watch():
        while not done.is_set():
            peaks[phase] = max(peaks.get(phase, 0), private_bytes() - baseline)
            time.sleep(0.001)

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()


def measure(base, folder, warm_up):
    config, source, baseline = Config(device="cpu"), find_source(base), private_bytes()
    with measuring(f"{warm_up}load", baseline):
        model = load_model(config, source, training=True).model
    step = TrainStep(model, build_optimizer(model, config, torch.float32), config, 1, torch.float32)
    with measuring(f"{warm_up}save", baseline):
        checkpoints = Checkpoints(folder, step, {"base": base, "tuning": None}, owner=ranks.is_main())
        checkpoints.write(checkpoints.snapshot(1, to_host=False))
    with measuring(f"{warm_up}export", baseline):
        export(Tuned.in_memory(model), None, source, folder / "export", config, {})
    peaks["share"] = sum(local_part(weight).nbytes for weight in model.parameters())


def merge(base, folder, warm_up):
    config = Config(device="cpu", lora_rank=2)
    loaded = load_model(config, find_source(base), training=True)
    export(Tuned.in_memory(loaded.model), loaded.lora, find_source(base), folder / "adapter", config, {})
    del loaded
    with measuring(f"{warm_up}merge", private_bytes()):
        run_export(Config(load=str(folder / "adapter"), save=folder / "merged", merge=True))


if __name__ == "__main__":
    tiny, large, out = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    ranks.start_process_group(torch.device("cpu"))
    for work in (measure, merge):
        work(tiny, out / "warm-up", "warm-up ")  # so that lazy imports do not count
        work(large, out, "")
    (out / f"rank-{ranks.rank()}.json").write_text(json.dumps(peaks))
    torch.distributed.destroy_process_group()
