"""The plan that a job makes before it loads weights: its mesh, a warning if it will not fit, and advice if it has not.

A trace needs a fake process group, so it runs in a process of its own.
"""

import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from tunebook.core.errors import log
from tunebook.environment import ranks_in_node
from tunebook.hardware import ranks
from tunebook.hardware.memory import memory_bytes
from tunebook.hardware.out_of_memory import advise_when_out_of_memory
from tunebook.settings.common import Settings
from tunebook.settings.language import LanguageConfig
from tunebook.settings.mesh import Mesh
from tunebook.vlm.planning.advice import advise, describe
from tunebook.vlm.planning.host import disk_bytes
from tunebook.vlm.planning.planner import GIB, Devices, Job, Plan, Planner, capacity_for, smallest_mesh, usable_bytes
from tunebook.vlm.planning.weights import Weights
from tunebook.vlm.planning.workload import Data, Workload, find_workload

# After running out of memory with a plan that fitted, the advice is for so much of that plan.
SHARE_AFTER_A_SURPRISE = 0.9
# The recipe's package is made importable first, since a copied one is on no path.
CHILD = """
import pickle, sys, types
with open(sys.argv[1], "rb") as file:
    sys.path[:], package, folders = pickle.load(file)
    if folders:
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = folders
    result = pickle.load(file)()
with open(sys.argv[1], "wb") as file:
    pickle.dump(result, file)
"""


def plan_before_loading(
    job: Job, config: LanguageConfig, model: PreTrainedModel, data: Data, device: torch.device
) -> Mesh:
    """Every rank must call this, and gets the same mesh."""
    config, weights = replace(config, device=device.type), Weights(model, job.parts.units(model), job.dtype)
    capacity = min(ranks.gather((config.device_memory_gib or 0) * GIB or memory_bytes(device)))
    host = min(ranks.gather((config.host_memory_gib or 0) * GIB or psutil.virtual_memory().total))
    node_size = math.gcd(*ranks.gather(ranks_in_node()))
    devices = Devices(ranks.world_size(), node_size, usable_bytes(capacity), device.type, host)
    mesh = _by_weights_alone(weights, config, devices)
    is_planned = device.type in ("cuda", "npu") or config.device_memory_gib
    survey = cache(partial(_survey, job, config, data))
    if is_planned:
        advise_when_out_of_memory(
            lambda: _in_another_process(config, _after_running_out, job, survey(), config, devices)
        )
    # One device has no mesh to choose, and a prediction should not wait for a plan.
    if is_planned and (job.training or devices.count > 1):
        if planned := ranks.on_main(partial(_in_another_process, config, _plan, job, survey(), config, devices)):
            plan, advice = planned
            mesh = plan.mesh
            _report(plan, advice, devices, capacity)
        if job.training and config.save and ranks.is_main():
            _warn_of_a_small_disk(job, config, weights, survey().steps)
    if devices.count > 1:
        log.info("%s", mesh)
    if devices.count > 1 and not mesh.gather_for_evaluation and weights.gathered(mesh):
        log.info("the weights would not fit gathered, so an evaluation gathers them again for each generated token")
    return mesh


def _survey(job: Job, config: LanguageConfig, data: Data) -> Workload:
    """Every rank must call this. Each gets the first rank's samples, since any may be the one to run out of memory."""
    found = [find_workload(data, config, ranks.world_size(), job.model_config, job.parts, training=job.training)]
    if ranks.world_size() > 1:
        torch.distributed.broadcast_object_list(found)
    return found[0]


def _by_weights_alone(weights: Weights, config: LanguageConfig, devices: Devices) -> Mesh:
    """For a CPU, whose memory is not the job's own, and where a trace has failed."""
    smallest, meshes = smallest_mesh(weights, config, devices), weights.meshes(config, devices.count, devices.per_node)
    fitting = (each for each in meshes if weights.on_device(each) + weights.gathered(each) <= devices.usable / 2)
    mesh = next(fitting, None)
    return replace(mesh, gather_for_evaluation=True) if mesh else smallest


def _plan(job: Job, workload: Workload, config: LanguageConfig, devices: Devices) -> tuple[Plan, str]:
    planner = Planner(job, workload)
    plan = planner.plan(config, devices)
    return plan, "" if plan.fits else describe(advise(planner, config, devices))


def _report(plan: Plan, advice: str, devices: Devices, capacity: float) -> None:
    needed = f"each device needs about {plan.per_device['total'] / GIB:.1f} of its {capacity / GIB:.1f} GiB"
    if plan.fits:
        log.info("by the plan, %s", needed)
    elif plan.fits_devices:
        sizes = plan.per_node["total"] / GIB, (devices.host_memory or 0) / GIB
        log.warning("this job may not fit: each node needs about %.1f of its %.1f GiB. %s", *sizes, advice)
    else:
        headroom = (capacity - devices.usable) / GIB
        log.warning("this job may not fit: %s, and %.1f should stay free. %s", needed, headroom, advice)


def _after_running_out(job: Job, workload: Workload, config: LanguageConfig, devices: Devices) -> str:
    planner = Planner(job, workload)
    if not (plan := planner.plan(config, devices)).fits_devices:
        return describe(advise(planner, config, devices))
    expected = plan.per_device["total"]
    usable = SHARE_AFTER_A_SURPRISE * expected
    advice = advise(planner, config, replace(devices, usable=usable))
    if plan.mesh.gather_for_evaluation:  # No other flag says whether an evaluation keeps the weights gathered.
        smaller = ["--device-memory-gib", f"{capacity_for(usable) / GIB:.3f}"]
        advice = [
            each if each.plan.mesh.gather_for_evaluation else replace(each, flags=each.flags + smaller)
            for each in advice
        ]
    return f"The plan expected {expected / GIB:.1f} GiB, so this is for a tenth less. {describe(advice)}"


def _warn_of_a_small_disk(job: Job, config: LanguageConfig, weights: Weights, steps: int | None) -> None:
    is_adapter, folder = bool(config.lora_rank or job.source.tuning), config.output_folder()
    needed = disk_bytes(weights, config, steps, job.model_config.dtype or job.dtype, is_adapter=is_adapter)["total"]
    written = sum(path.stat().st_size for name in ("checkpoints/*/*", "export/*") for path in folder.glob(name))
    if needed - written > (free := shutil.disk_usage(folder).free):
        message = "the checkpoints and the export will take %.1f GiB more, but %s has %.1f free. See --keep-checkpoints"
        log.warning(message, (needed - written) / GIB, folder, free / GIB)


def _in_another_process(config: Settings, function: Callable[..., Any], *arguments: Any) -> Any:
    """None if it fails: a job can do without its plan."""
    package = type(config).__module__.partition(".")[0]
    module = sys.modules[package]
    folders = [] if getattr(module, "__file__", None) else [*getattr(module, "__path__", ())]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "work")
        try:
            path.write_bytes(pickle.dumps((sys.path, package, folders)) + pickle.dumps(partial(function, *arguments)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:  # such as a lambda in the recipe's `Parts`
            cause = str(error)
        else:
            variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            done = subprocess.run([sys.executable, "-c", CHILD, path], env=variables, capture_output=True, check=False)
            if not done.returncode:
                return pickle.loads(path.read_bytes())
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    log.warning("this job's memory could not be planned: %s", cause)
    return None
