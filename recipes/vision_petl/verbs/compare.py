"""The `compare` verb: several methods under one protocol."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from tunebook import (
    InputError,
    RunError,
    digest,
    log,
    read_json,
    require_inside,
    wait_passing_signals,
    without_secrets,
    write_json,
    write_text,
)
from tunebook.data import media_digest
from tunebook.sources import resolve_source
from tunebook.training import claim_folder

from ..config import Config
from ..inputs.splits import choose_images
from ..model.architectures import ARCHITECTURES
from ..model.backbone import describe
from ..model.methods import FOR_ANY_BACKBONE, METHODS, choose_methods, require_possible
from ..model.tiny import write_tiny
from .ranking import main_score, plot, summarise, table

FORMAT_VERSION = 1
INPUTS_FILE = ".tunebook-inputs"
NOT_IN_PROTOCOL = ("config", "save", "method", "size", "stop_at_step", "lrs", "seeds", "left_to_data")
STAGING = ("data_url", "checkpoint_url", "train_url", "pre_command", "post_command")  # done once, around them all


def run_compare(config: Config) -> None:
    """Each run has a process of its own, so that it resumes and its peak memory is its own."""
    config.path("data_path")
    if config.stop_at_step:
        log.warning("`compare` does not use --stop-at-step")
    if config.validate and config.lrs:
        raise InputError("--lrs are chosen on the images of --validate, so the comparison cannot be scored on those")
    model_type = describe(resolve_source(config, write_tiny, weights=False).folder).model_type
    entries = [*dict.fromkeys(config.method or (METHODS if model_type in ARCHITECTURES else FOR_ANY_BACKBONE))]
    sizes = {entry: config.size if any(choose_methods([entry]).values()) else () for entry in entries}
    for entry in entries:
        require_possible(model_type, choose_methods([entry], sizes[entry]))
    folder = config.path("save")
    with claim_folder(folder):
        protocol = _settle_protocol(config, folder)
        _require_same_inputs(config, folder)
        # The protocol's file has them without their passwords.
        urls = [
            f"--{name}={url}" for name, url in (("load", config.load), ("processor-path", config.processor_path)) if url
        ]
        runs, searches = {}, {}
        for entry in entries:
            flags = ["--method", entry, "--size", *map(str, sizes[entry]), *urls]
            runs[entry], searches[entry] = _train_method(config, protocol, entry.replace(":", "-"), flags)
        score = main_score(config)
        results = [row | searches[row["method"]] for row in summarise(runs, score)]
        write_json(folder / "compare.json", {"format_version": FORMAT_VERSION, "results": results})
        plot(results, score, folder / "compare.png")
    log.info("\n%s\nThe figures are in %s, and the plot is compare.png", table(results, score), folder / "compare.json")


def _train_method(config: Config, protocol: Path, name: str, flags: list[str]) -> tuple[list[Path], dict[str, Any]]:
    """Returns a run for each seed, and the validation score of each rate that was tried."""

    def trained(name: str, *more: str) -> Path:
        require_inside(protocol.parent, run := protocol.parent / name)
        if not (run / "eval.json").exists():
            log.info("\n=== %s ===", name)
            _train(protocol, run, [*flags, *more])
        return run

    tried: dict[float, dict[str, Any]] = {}
    score = (config.export_best or main_score(config)).rpartition("/")[2]  # A validation split has no sources.
    validating = ["--validate", *["--export-best", score] * bool(config.export_best)]
    for rate in sorted({*config.lrs}):
        try:
            run = trained(f"{name}_lr{rate!r}_validation", "--lr", repr(rate), *validating)
            tried[rate] = read_json(run / "eval.json")
        except RunError as error:
            if error.status != 1 or not tried:  # After a lower rate that worked, this one has most likely diverged.
                raise
            log.warning("%s failed at the rate %g, so that rate is left out", name, rate)
    if tried:
        sign = 1 if config.direction_of(score) == "min" else -1
        best = min(tried, key=lambda rate: (sign * tried[rate][score], tried[rate]["loss"]))
        if len(tried) > 1 and best in (min(config.lrs), max(config.lrs)):
            log.warning("the best rate for %s, %g, is at an end of --lrs. One beyond it may be better", name, best)
        name, flags = f"{name}_lr{best!r}", [*flags, "--lr", repr(best)]
    subset = ["--subset-seed", str(config.seed if config.subset_seed is None else config.subset_seed)]
    runs = [trained(f"{name}_seed{seed}", "--seed", str(seed), *subset) for seed in dict.fromkeys(config.seeds)]
    searched = {"validation": {repr(rate): scores[score] for rate, scores in tried.items()}}
    return runs or [trained(name)], searched if tried else {}


def _settle_protocol(config: Config, folder: Path) -> Path:
    """Writes the settings that all methods share. Evaluating only at the end keeps a comparison short."""
    settings: dict[str, Any] = dataclasses.asdict(config) | {"eval_each_epoch": config.export_best is not None}
    settings |= {name: settings[name] and without_secrets(settings[name]) for name in ("load", "processor_path")}
    path, recorded = folder / "protocol.json", _as_config_file(settings) | {"size": list(config.size)}
    fixed = read_json(path) if path.exists() and any(folder.glob("*/args.json")) else {}
    if fixed:
        # A setting that an older file lacks had its default.
        earlier = _as_config_file(dataclasses.asdict(Config())) | fixed
        if changed := ["--" + name.replace("_", "-") for name in earlier if earlier[name] != recorded.get(name)]:
            raise InputError(f"the comparison in {folder} used another {', '.join(changed)}. Use a new --save")
    # A value in the file counts as given, so the runs would not ask the data.
    write_json(
        path, {name: value for name, value in recorded.items() if name in fixed or name not in config.left_to_data}
    )
    return path


def _require_same_inputs(config: Config, folder: Path) -> None:
    """A finished run is not started again, so it cannot notice that the files behind the same flags have changed."""
    source, splits = resolve_source(config, write_tiny), choose_images(config)[:2]
    images = [media_digest(each.records[n].media) for each in splits if each for n in range(len(each.records))]
    inputs = digest(
        source.fingerprint(), source.setup_digest(config), [each and each.labels for each in splits], images
    )
    path = folder / INPUTS_FILE
    if path.is_file() and any(folder.glob("*/eval.json")) and path.read_text() != inputs:
        raise InputError(f"the data or the model has changed since the runs in {folder} finished. Use a new --save")
    write_text(path, inputs)


def _as_config_file(settings: dict[str, Any]) -> dict[str, Any]:
    shared = {name: value for name, value in settings.items() if name not in NOT_IN_PROTOCOL + STAGING}
    for name in ("data_path", "eval_data_path"):
        if more := shared.pop(f"more_{name}s"):
            shared[name] = [shared[name], *more]
    return dict(json.loads(json.dumps(shared, default=str)))


def _train(protocol: Path, run: Path, flags: list[str]) -> None:
    recipe = str(Path(__file__).resolve().parents[1])
    command = [sys.executable, "-P", "-m", "tunebook", recipe, "--config", str(protocol), "--save", str(run), *flags]
    if status := wait_passing_signals(subprocess.Popen(command, process_group=0)):
        error = RunError(f"the run in {run} ended with status {status}; the same command resumes the comparison")
        error.status = status
        raise error
    if not (run / "eval.json").exists():
        raise InputError("compare needs held-out images: give --eval-data-path, or a --val-ratio above 0")
