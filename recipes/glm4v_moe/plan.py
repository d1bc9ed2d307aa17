"""The `plan` verb."""

from typing import Any

import torch

from tunebook.core.sources import resolve_source
from tunebook.core.vlm import block_bytes, plan_memory, stack_bytes, trains

from .config import Config
from .model import PARTS, load_config
from .tiny import write_tiny


def run_plan(config: Config) -> None:
    source = resolve_source(config, write_tiny, weights=False)
    plan_memory(load_config(source), PARTS, config, source, tower_bytes)


def tower_bytes(model: Any, config: Config, dtype: torch.dtype) -> int:
    """For one image in each sample, as large as --max-pixels and --seq-length allow."""
    tower, sizes = model.model.visual, model.config.vision_config
    patches_per_token = sizes.spatial_merge_size**2
    patches = config.seq_length * patches_per_token
    if config.max_pixels:
        patches = min(patches, config.max_pixels // sizes.patch_size**2)

    block = block_bytes(sizes.hidden_size, 5 * sizes.hidden_size, sizes.out_hidden_size, dtype)
    has_graph = any(map(trains, (tower.patch_embed, tower.embeddings, tower.blocks)))
    per_patch = stack_bytes(
        [block] * sizes.depth, sizes.hidden_size, dtype, recompute=config.recompute, has_graph=has_graph
    )
    per_patch += sizes.in_channels * sizes.temporal_patch_size * sizes.patch_size**2 * dtype.itemsize
    merger = block_bytes(sizes.out_hidden_size, 0, sizes.intermediate_size, dtype) if trains(tower) else 0
    return int((config.micro_batch_size or 1) * (patches * per_patch + patches // patches_per_token * merger))
