"""Runs `doctor`'s checks on the ranks that training would start."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tunebook.cli.doctor import findings as reports
from tunebook.cli.doctor.hosts import describe_hosts
from tunebook.cli.doctor.links import check_folder, check_links
from tunebook.cli.doctor.operators import check_operators
from tunebook.cli.doctor.trials import try_recipe
from tunebook.cli.launch import adopt_modelarts_rank, launch, plan_launch
from tunebook.core.device import resolve_device
from tunebook.core.dtype import resolve_dtype
from tunebook.core.errors import RunError, log
from tunebook.core.files import make_output_folder
from tunebook.environment import launched_as_rank
from tunebook.hardware import ranks
from tunebook.hardware.job import run_job
from tunebook.hardware.ranks import process_group_backend

STALL_MINUTES = 10


@dataclass(frozen=True)
class Examination:
    device: str | None
    dtype: str | None
    save: Path
    shared_folder: bool
    recipes: list[Path]
    mesh: dict[str, int]


def examine(asked: Examination, arguments: Sequence[str]) -> int:
    """`arguments` ask each rank's `tunebook` for the same. Returns the exit status."""
    adopt_modelarts_rank()
    make_output_folder(asked.save)
    if launched_as_rank() or (layout := plan_launch(asked.device)).world_size == 1:
        return run_job(lambda: _on_each_rank(asked), asked.device, STALL_MINUTES)
    if layout.node_rank == 0:
        (asked.save / reports.FILE).unlink(missing_ok=True)
    status = launch(layout, arguments)
    if layout.node_rank == 0 and reports.is_cut_short(asked.save):
        reports.show(asked.save)
    return status


def _on_each_rank(asked: Examination) -> None:
    device, findings = resolve_device(asked.device), reports.Findings(asked.save)
    dtypes = [*dict.fromkeys([torch.float32, resolve_dtype(asked.dtype, device)])]
    log.info("checking %d x %s, with the backend %s\n", ranks.world_size(), device.type, process_group_backend(device))
    describe_hosts(device, findings)
    is_shared = check_folder(asked.save, findings, must_be_shared=asked.shared_folder)
    if ranks.world_size() > 1:
        check_links(device, findings)
    wrong = check_operators(device, dtypes, findings)
    if asked.recipes and not is_shared:
        findings.add("training", "not tried, since the nodes do not share the folder")
    for recipe in asked.recipes if is_shared else ():
        try_recipe(recipe, asked.save, asked.device or device.type, dtypes, asked.mesh, findings)

    failed = ", ".join(dict.fromkeys([*wrong, *(name for name in findings.failed if name != "operators")]))
    findings.add(reports.RESULT, failed or "all passed", passed=not failed, shown=False)
    if ranks.is_main():
        reports.show(asked.save)
    ranks.barrier()
    if failed:
        hint = "; --no-fused-ops trains without the fused ones" * any("fused" in name for name in wrong)
        raise RunError(f"wrong or failing on {device.type}: {failed}{hint}")
