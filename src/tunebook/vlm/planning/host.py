"""What a job takes besides the devices: a node's memory, and the disk."""

import math

import torch

from tunebook.data.workers import STEPS_PER_WORKER
from tunebook.settings.language import LanguageConfig
from tunebook.settings.mesh import Mesh
from tunebook.settings.rewards import draws_in_training
from tunebook.vlm.planning.weights import FP32_BYTES, Weights
from tunebook.vlm.planning.workload import Workload


def host_bytes(
    weights: Weights, mesh: Mesh, config: LanguageConfig, workload: Workload, ranks: int, device_kind: str | None
) -> dict[str, int]:
    """On a node with so many ranks, without the programs themselves."""
    stored, lot = weights.stored(mesh), workload.largest_lot_bytes(mesh.world_size // mesh.cp_size)
    workers = config.most_default_workers if config.num_workers is None else config.num_workers
    # A copy of what trains is as large as its gradients.
    snapshot = (stored["gradients"] + stored["optimizer"]) * config.saves_in_background(device_kind)
    parts = {
        "offloaded": ranks * sum(stored.values()) * mesh.cpu_offload,
        "checkpoint": ranks * snapshot,
        "samples": ranks * (1 + STEPS_PER_WORKER * workers) * lot,
    }
    if draws_in_training(config) and getattr(config, "beta", 0):
        parts["reference"] = ranks * stored["gradients"]
    return parts | {"total": sum(parts.values())}


def disk_bytes(
    weights: Weights, config: LanguageConfig, steps: int | None, stored: torch.dtype, *, is_adapter: bool
) -> dict[str, int]:
    """In the run's folder at its fullest, when the oldest checkpoint still stands beside the newest."""
    saves = math.inf if config.save_interval else 1
    if steps and config.save_interval:
        saves = math.ceil(steps / config.save_interval)
    kept = min(saves, config.keep_checkpoints + 1 if config.keep_checkpoints else math.inf)
    # Without a number of steps, "keep all" has no bound, so that is the size of one.
    count = (1 if kept == math.inf else int(kept)) + bool(config.export_best)
    count += bool(config.save_interval)  # the one that the clock asked for
    alone = is_adapter and not config.merge
    parts = {
        "checkpoints": count * 3 * FP32_BYTES * weights.trainable,
        "export": weights.trainable * FP32_BYTES if alone else weights.parameters * stored.itemsize,
    }
    return parts | {"total": sum(parts.values())}
