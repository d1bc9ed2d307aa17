"""Brings a large model up, with the patches in their one right order."""

from copy import deepcopy
from functools import partial

from transformers import PreTrainedConfig

from tunebook.core.device import resolve_device
from tunebook.core.dtype import resolve_dtype
from tunebook.core.errors import log
from tunebook.model.attention import resolve_attention
from tunebook.model.nf4 import quantized_weights, require_bitsandbytes
from tunebook.settings.language import LanguageConfig, LoraSettings, PreferenceSettings
from tunebook.sources.models import Source
from tunebook.vlm.building.meta_model import build_without_weights, choose_storage, patch_model
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.building.self_check import choose_fast_paths
from tunebook.vlm.inputs.images import enable_images
from tunebook.vlm.kernels import npu_fusion
from tunebook.vlm.kernels.last_layer import recompute_all_but_last
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.parallel.sharding import shard, spread_rows
from tunebook.vlm.planning.at_start import plan_before_loading
from tunebook.vlm.planning.planner import Job
from tunebook.vlm.planning.workload import NO_DATA, Data
from tunebook.weights.load import load_weights

EMBEDDING_STD = 0.02


def prepare(
    model_config: PreTrainedConfig,
    parts: Parts,
    config: LanguageConfig,
    source: Source,
    *,
    training: bool,
    data: Data = NO_DATA,
) -> Loaded:
    """Checks the patches, builds on the meta device, adds LoRA, freezes, patches, shards, and reads this rank's slices.

    `data` is the dataset for training and the one for evaluation, to plan the memory by. Every rank must call this.
    """
    device = resolve_device(config.device)
    dtype = resolve_dtype(config.dtype, device, model_config.dtype)
    # transformers' flash attention can neither divide a row over ranks, nor let answers share their prompt.
    shares = training and isinstance(config, PreferenceSettings) and config.objective != "sft"
    is_sdpa = config.cp_size > 1 or (shares and config.attn_impl == "auto")
    attention = resolve_attention("sdpa" if is_sdpa else config.attn_impl, device, dtype)
    fusing_on = device if npu_fusion.is_wanted(config, device) else None
    paths = choose_fast_paths(model_config, parts, attention, partial(patch_model, parts), fusing_on)

    model, lora = build_without_weights(model_config, parts, config if training else LoraSettings(), source, attention)
    choose_storage(model, parts, config, source, dtype, training=training)
    if quantized := quantized_weights(model).values():
        require_bitsandbytes()
        log.info("%s frozen weights are held in 4 bits", f"{sum(weight.shape.numel() for weight in quantized):,}")
    job = Job(deepcopy(model_config), parts, source, dtype, training, paths)  # The patches write into the config.
    mesh = plan_before_loading(job, config, model, data, device)

    patch_model(parts, model, paths)
    if paths.fused:
        npu_fusion.fuse(model, parts.fusable)  # after packing, whose attention it replaces
    if config.recompute:
        recompute_all_but_last(model)
    shard(model, parts.units(model), device, dtype, mesh)
    spread_rows(model, device, mesh, parts.split_pictures)
    enable_images(model, parts.tower)
    changed = load_weights(model, source, device, config, embedding_std=EMBEDDING_STD, on_host=config.cpu_offload)
    return Loaded(model, dtype, lora, changed)
