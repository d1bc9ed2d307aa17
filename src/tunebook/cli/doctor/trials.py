"""Trains each recipe's tiny model for a few steps on all ranks, and compares that with one process on the CPU."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from tunebook.cli.doctor.findings import Findings
from tunebook.cli.finding import import_recipe
from tunebook.console import console
from tunebook.core.errors import RunError, log
from tunebook.core.files import remove_folder
from tunebook.core.tensor_files import TensorFiles
from tunebook.hardware import ranks
from tunebook.settings.marks import flag
from tunebook.sources.run_files import TINY_FOLDER
from tunebook.training.metrics import read_metrics

STEPS = 3
# For each step's loss, and relative for its gradient norm. In fp32, a GPU's convolutions may round to TF32.
TOLERANCES = {torch.float32: (2e-3, 2e-2), torch.bfloat16: (0.1, 0.25), torch.float16: (0.1, 0.25)}
ONE_PROCESS = {"NPROC_PER_NODE": "1", "NNODES": "1", "NODE_RANK": "0"}
OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def try_recipe(
    recipe: Path, folder: Path, device: str, dtypes: list[torch.dtype], mesh: Mapping[str, int], findings: Findings
) -> None:
    """`mesh` has settings such as `ep_size`, for the recipes that take them. Every rank must call this."""
    main = import_recipe(recipe)
    flags = ["--load=tiny", f"--train-iters={STEPS + 1}", f"--stop-at-step={STEPS}", "--warmup-ratio=0", "--lr=3e-4"]
    flags += [f"--global-batch-size={2 * ranks.world_size()}", "--no-eval-first", "--num-workers=0"]
    log.info("training the tiny model of %s", recipe.name)
    runs = folder / Path(ranks.on_main(lambda: tempfile.mkdtemp(prefix=f"{recipe.name}-", dir=folder))).name
    expected = ranks.on_main(lambda: _on_one_cpu(recipe, flags, runs / "cpu"))
    settings = {field.name for field in dataclasses.fields(main.Config)}
    if not any("experts" in name for name in TensorFiles.of_model(runs / "cpu" / TINY_FOLDER).tensors):
        settings.discard("ep_size")
    mesh_flags = [f"{flag(name)}={size}" for name, size in mesh.items() if name in settings]
    for dtype in dtypes:
        name = str(dtype).removeprefix("torch.")
        run, title = runs / name, " ".join([name, *mesh_flags])
        console.quiet = True
        try:
            status = main.main([*flags, *mesh_flags, f"--device={device}", f"--dtype={name}", f"--save={run}"])
        finally:
            console.quiet = False
        if status:
            findings.add(recipe.name, f"{title}: it ended with status {status}; see {run}", passed=False)
            return
        found, warnings = ranks.on_main(lambda run=run: (_steps(run), _warnings(run)))  # type: ignore[misc]
        # fp16 may skip its first steps while it finds its loss scale.
        pairs = [*zip(found, expected, strict=True)][: 1 if dtype == torch.float16 else None]
        errors = torch.tensor([[ours[0] - plain[0], (ours[1] or plain[1]) / plain[1] - 1] for ours, plain in pairs])
        loss, norm = errors.abs().amax(dim=0).tolist()
        text = (
            f"{title}: over {len(pairs)} steps, the loss is {loss:.1e} and the gradient norm {norm:.1e} off the CPU's"
        )
        passed = loss <= TOLERANCES[dtype][0] and norm <= TOLERANCES[dtype][1]
        findings.add(recipe.name, ". ".join([text, *warnings]), passed=passed)
    if recipe.name not in findings.failed:
        ranks.on_main(lambda: remove_folder(runs))


def _on_one_cpu(recipe: Path, flags: list[str], run: Path) -> list[tuple[float, float]]:
    command = [sys.executable, "-P", "-m", "tunebook", str(recipe), *flags, "--device=cpu", f"--save={run}"]
    variables = {name: value for name, value in os.environ.items() if name not in OF_A_RANK} | ONE_PROCESS
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunError(f"{recipe.name} does not train its tiny model on the CPU: {done.stderr.strip()}")
    return _steps(run)


def _steps(run: Path) -> list[tuple[float, float]]:
    return [(line["loss"], line["grad_norm"]) for line in read_metrics(run / "metrics.jsonl") if "loss" in line]


def _warnings(run: Path) -> list[str]:
    lines = (run / "train.log").read_text(encoding="utf-8").splitlines()
    return [line.partition(" WARNING ")[2] for line in lines if " WARNING " in line]
