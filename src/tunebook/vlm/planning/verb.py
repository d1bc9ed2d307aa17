"""The `plan` verb: the mesh, the memory, the disk, a step's cost and the hours, without any weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from tunebook.console import counting, format_table
from tunebook.core.device import PREFERENCE
from tunebook.core.dtype import DTYPES
from tunebook.core.errors import InputError, log
from tunebook.core.files import FORMAT_VERSION, write_json
from tunebook.data.batches import Batches
from tunebook.data.sampling import Limits
from tunebook.settings.common import Settings
from tunebook.settings.language import LanguageConfig, MeshSettings
from tunebook.settings.mesh import Mesh
from tunebook.settings.rewards import draws_in_training
from tunebook.sources.models import Source
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.inputs.samples import TextSample, tokens_run, with_stand_in
from tunebook.vlm.passes import TextDataset
from tunebook.vlm.planning.advice import advise, describe
from tunebook.vlm.planning.host import disk_bytes
from tunebook.vlm.planning.hours import Work, estimate_hours
from tunebook.vlm.planning.planner import GIB, Devices, Job, Plan, Planner, usable_bytes
from tunebook.vlm.planning.tally import COLLECTIVES
from tunebook.vlm.planning.trace import Tracer
from tunebook.vlm.planning.workload import NO_DATA, Data, find_workload, fullest_group, packed_groups, text_sample

STEPS_WITHOUT_DATA = 1000


def planned_dtype(config: Settings, stored: torch.dtype | None) -> torch.dtype:
    """A plan is for an accelerator unless --device says cpu, wherever it is made."""
    return (
        DTYPES[config.dtype] if config.dtype else torch.float32 if config.device == "cpu" else stored or torch.bfloat16
    )


def planned_devices(config: MeshSettings) -> Devices:
    if not (config.world_size and config.device_memory_gib):
        raise InputError("plan needs --world-size and --device-memory-gib")
    usable, kind = usable_bytes(config.device_memory_gib * GIB), config.device and config.device.partition(":")[0]
    if kind and kind not in PREFERENCE:
        raise InputError(f"--device takes {', '.join(PREFERENCE)}, not {config.device}")
    return Devices(
        config.world_size, config.node_size, usable, kind, config.host_memory_gib and config.host_memory_gib * GIB
    )


def plan_run(
    model_config: PreTrainedConfig, parts: Parts, config: LanguageConfig, source: Source, data: Data = NO_DATA
) -> None:
    """Prints the plan, and writes plan.json if there is a --save. `data` is for training, and for evaluation."""
    (dataset, held_out), devices = data, planned_devices(config)
    if config.data_path and config.sample_tokens:
        raise InputError("give --data-path or --sample-tokens, not both")
    if config.eval_data_path and dataset is None:
        raise InputError("plan takes --eval-data-path only together with --data-path")
    if (config.sample_tokens or 0) > config.seq_length:
        raise InputError(f"--sample-tokens {config.sample_tokens} is more than --seq-length {config.seq_length}")
    job = Job(model_config, parts, source, planned_dtype(config, model_config.dtype))
    data = dataset, dataset if held_out is None else held_out
    workload = find_workload(data, config, devices.count, model_config, parts, training=True)
    log.info("tracing steps without weights, for this mesh and for the fewest devices that would do")
    with counting("steps traced") as advance:
        planner = Planner(job, workload, advance)
        plan, described = memory_plan(planner, config, devices)
        if not plan.fits:
            log.info("looking for flags with which it fits")
        advice = [] if plan.fits else advise(planner, config, devices)
    if not plan.fits:
        log.info("%s\n", describe(advice))
    described["advice"] = [
        {"flags": each.flags, "same_results": not each.consequences, "total": each.plan.per_device["total"]}
        for each in advice
    ]
    if dataset or config.sample_tokens:
        costs, work = _cost_plan(planner.model(config)[1], config, plan.mesh, dataset or _SameTexts(config))
        work = replace(work, steps=workload.steps or work.steps, held_out=len(held_out or ()))
        described |= costs | {"hours": (hours := estimate_hours(work, config, devices, job.dtype))}
        assumed = "".join(f"\n  {each}" for each in hours["assumed"])
        log.info(
            "\nThe job should take %s to %s hours. That assumes:%s",
            *map(_rounded, (hours["least"], hours["most"])),
            assumed,
        )
    else:
        log.info("This is for the fullest samples that the flags allow. Add --data-path for yours, and the hours")
    if config.save:
        path = config.output_folder() / "plan.json"
        if path.exists() and b'"bytes_per_device"' not in path.read_bytes():
            raise InputError(f"{path} is not a plan. Move it, or name another --save")
        write_json(path, described)


def memory_plan(planner: Planner, config: LanguageConfig, devices: Devices) -> tuple[Plan, dict[str, Any]]:
    """Prints it too. Returns what goes into plan.json."""
    job, weights = planner.job, planner.model(config)[0]
    if not weights.trainable:
        raise InputError("every parameter is frozen, so there is nothing to train")
    plan, fewest = planner.plan(config, devices), planner.fewest_devices(config, devices)
    stored, is_adapter = job.model_config.dtype or job.dtype, bool(config.lora_rank or job.source.tuning)
    on_disk = disk_bytes(weights, config, planner.workload.steps, stored, is_adapter=is_adapter)

    micro_batches, _ = planner.workload.micro_batches(config, planner.workload.data_ranks, padded=False)
    tokens = max(map(tokens_run, micro_batches), default=0)
    counts = (f"{count:,}" for count in (weights.parameters, weights.trainable, tokens))
    log.info("%s parameters, %s trainable; %s tokens in the fullest micro-batch", *counts)
    if devices.count > 1:
        log.info("%s", plan.mesh)
    notes = dict.fromkeys(("weights", "gradients", "optimizer"), "on the host" * plan.mesh.cpu_offload)
    _print_sizes(
        "per device",
        plan.per_device,
        notes
        | {
            "evaluation": "or drawing a group, " * bool(draws_in_training(config))
            + "in place of gradients, activations and buffers"
        },
    )
    _print_sizes("host memory per node", plan.per_node, {"checkpoint": "while one is written in the background"})
    _print_sizes(
        "disk", on_disk, {"total": f"besides the model's {weights.parameters * stored.itemsize / GIB:,.0f} GiB"}
    )
    log.info(
        "This %s on %d device(s) of %g GiB, of which %.1f are usable. The fewest that would do: %s",
        "fits" if plan.fits_devices else "does not fit",
        devices.count,
        config.device_memory_gib,
        devices.usable / GIB,
        fewest or "no number",
    )
    for count in sorted({devices.count, fewest or devices.count}):
        try:
            config.micro_batch_for(count)
        except InputError as error:
            log.warning("on %d devices, `train` would need another batch size: %s", count, error)
    if not plan.fits_host:
        log.info("It does not fit in a node's %g GiB", config.host_memory_gib)
    return plan, {
        "format_version": FORMAT_VERSION,
        "parameters": weights.parameters,
        "trainable": weights.trainable,
        "mesh": {name: getattr(plan.mesh, name) for name in ("shard_size", "ep_size", "cp_size", "frozen_whole")},
        "bytes_per_device": plan.per_device,
        "usable_bytes": round(devices.usable),
        "host_bytes_per_node": plan.per_node,
        "disk_bytes": on_disk,
        "fits": plan.fits,
        "fewest_devices": fewest,
    }


def _print_sizes(title: str, sizes: Mapping[str, int], notes: Mapping[str, str]) -> None:
    rows = [(name, f"{size / GIB:,.2f}", notes.get(name, "")) for name, size in sizes.items()]
    log.info("%s\n", format_table((title, "GiB", ""), rows))


def _cost_plan(tracer: Tracer, config: LanguageConfig, mesh: Mesh, dataset: TextDataset) -> tuple[dict[str, Any], Work]:
    """For the first step, on the rank with the most work."""
    limits = Limits(config.micro_batch_for(mesh.world_size, on_cpu=config.device == "cpu"), config.token_limit())
    one_step = replace(config, train_iters=1, epochs=None, device="cpu")
    batches = Batches(dataset, one_step, limits=limits, planned_ranks=mesh.world_size)
    (batch,) = batches.after(0)
    micro_batches = [with_stand_in(micro_batch, dataset.stand_in) for micro_batch in batch.micro_batches]
    if draws_in_training(config):
        groups = [fullest_group(each, config) for own in batch.micro_batches for each in own.samples]
        micro_batches = [[*draws] for draws in packed_groups(groups, config, not tracer.paths.packing)]
        batch = replace(batch, tokens=sum(map(tokens_run, micro_batches)))
    step, token = tracer.costs(mesh, micro_batches, recompute=config.recompute, rows=config.planned_rows)

    received = {name: step[name] for name in COLLECTIVES}
    per_step = {name: step[name] for name in ("flops", "needed_flops")} | {"received_bytes": sum(received.values())}
    per_token = sum(token[name] for name in COLLECTIVES)
    rows = [
        ("computed in a step", f"{step['flops'] / 1e12:,.3f} TFLOP"),
        ("of which needed", f"{step['needed_flops'] / 1e12:,.3f} TFLOP"),
        ("received in a step", f"{per_step['received_bytes'] / 1e9:,.3f} GB"),
        *((f"of which by {name}", f"{size / 1e9:,.3f} GB") for name, size in received.items() if size),
        (f"received for a generated token, in {config.planned_rows} row(s)", f"{per_token / 1e9:,.3f} GB"),
    ]
    title = f"per rank, with {batch.tokens:,} tokens in {len(micro_batches)} micro-batch(es)"
    log.info("%s", format_table((title, ""), rows))
    details = {"tokens": batch.tokens, "micro_batches": len(micro_batches), "received_by_collective": received}
    answers = [len(each.input_ids) - each.prompt_length for own in batch.micro_batches for each in own.samples]
    work = Work(
        step + Counter(received=per_step["received_bytes"]),
        token + Counter(received=per_token),
        steps=config.train_iters or STEPS_WITHOUT_DATA,
        steps_per_epoch=batches.order.steps_per_epoch,
        held_out=0,
        answer_tokens=fmean(answers or [0]),
        layers=tracer.model.config.get_text_config().num_hidden_layers,
    )
    return {"per_step": per_step | details, "per_generated_token": {"received_bytes": per_token}}, work


def _rounded(hours: float) -> str:
    return np.format_float_positional(hours, precision=2, fractional=False, trim="-")


class _SameTexts:
    """A step of samples of --sample-tokens."""

    fingerprint = ""

    def __init__(self, config: LanguageConfig) -> None:
        self._sample, self._count = text_sample(config.sample_tokens or 0), config.global_batch_size

    def __len__(self) -> int:
        return self._count

    def cost(self, index: int) -> int:
        return self._sample.tokens

    def load(self, index: int, epoch: int) -> TextSample:
        return self._sample

    def stand_in(self, branches: frozenset[str]) -> TextSample:
        return text_sample(2)
