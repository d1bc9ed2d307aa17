"""`compare`, for a recipe that has none of its own: picks a learning rate on validation data, and trains some seeds."""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from tunebook.cli.argv import given_values, without
from tunebook.cli.parse import parse
from tunebook.console import format_table, log_to_console
from tunebook.core.errors import InputError, RunError, log
from tunebook.core.files import FORMAT_VERSION, json_text, make_output_folder, read_json, require_inside
from tunebook.core.model_files import ARGS_FILE
from tunebook.evaluation.formatting import format_interval, format_number
from tunebook.evaluation.result import Evaluation
from tunebook.results import INTERVALS_KEY, SAMPLES_FILE, require_free, write_results
from tunebook.settings.common import RunConfig
from tunebook.signals import wait_passing_signals
from tunebook.sources.run_files import SPLITS_KEY

VALIDATION_SHARE, RESULTS_FILE = 0.2, "compare.json"


def compare(folder: Path, recipe: Any, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(f"{folder.name} compare", description=__doc__, allow_abbrev=False)
    parser.epilog = "All other flags are those of `train`."
    parser.add_argument("--lrs", type=float, nargs="+", default=[], help="learning rates to choose from")
    parser.add_argument("--seeds", type=int, nargs="+", default=[], help="train with the best rate once for each")
    parser.add_argument("--save", type=Path, default=Path(f"runs/{folder.name}-compare"), help="for all the runs")
    own, flags = parser.parse_known_args(arguments)
    log_to_console()
    config = parse(recipe.Config, recipe.VERBS, ["train", *flags], folder).config
    if not config.has_data or not (own.lrs or own.seeds) or not all(rate > 0 for rate in own.lrs):
        raise InputError("compare needs --data-path, and --seeds or --lrs above 0")
    refused = {"train_url", "stop_at_step", *["lr"] * bool(own.lrs), *["seed"] * bool(own.seeds)}
    if clashing := sorted(refused & given_values(flags).keys()):
        raise InputError(f"this comparison takes no --{clashing[0].replace('_', '-')}")
    if getattr(config, "quantize", "none") != "none" and config.merge:
        raise InputError("a merged export of a 4-bit base has no scores, so this comparison takes no --merge")
    require_free(make_output_folder(own.save), [RESULTS_FILE])

    is_split_asked = config.val_ratio and not config.eval_data_path
    scored = flags if is_split_asked else [*flags, "--val-ratio-is-fallback"]
    scored = [*scored, *["--val-ratio", str(VALIDATION_SHARE)] * (not config.val_ratio)]

    def start(*words: object) -> None:
        command = [sys.executable, "-P", "-m", "tunebook", str(folder), *map(str, words)]
        if status := wait_passing_signals(subprocess.Popen(command, process_group=0)):
            (
                error := RunError(f"that ended with status {status}; the same command resumes the comparison")
            ).status = status
            raise error

    def train(name: str, *more: object, validates: bool) -> Evaluation:
        """Each run has a process of its own, and resumes. One that has finished checks its data, and evaluates."""
        require_inside(own.save, run := own.save / name)
        log.info("\n=== %s ===", name)
        start(*(_validating(flags, config) if validates else scored), *more, "--save", run)
        if not (run / SAMPLES_FILE).is_file():
            raise InputError(f"{run} has no scores to compare; its log says why")
        return Evaluation.read(run)

    def main_score(evaluation: Evaluation) -> str:
        named = [config.export_best, (config.export_best or "").rpartition("/")[2], *evaluation.measures]
        return str(next(name for name in named if name in evaluation.scores))

    if own.lrs and not is_split_asked:  # Only the last runs read any evaluation data.
        log.info("=== check, which reads the data and trains nothing ===")
        start("check", *scored)
    tried: dict[float, Evaluation] = {}
    for rate in sorted({*own.lrs}):
        try:
            tried[rate] = train(f"lr{rate!r}_validation", "--lr", repr(rate), validates=True)
        except RunError as error:
            if error.status != 1 or not tried:  # After a lower rate that worked, this one has most likely diverged.
                raise
            log.warning("the rate %g has failed, so it is left out", rate)
    results, chosen, prefix = {}, [], ""
    if tried:
        best = _best_rate(tried, main_score(next(iter(tried.values()))), config)
        results, chosen, prefix = (
            {f"lr {rate:g}, validation": each for rate, each in tried.items()},
            ["--lr", best],
            f"lr{best!r}_",
        )
    runs = {
        seed: train(f"{prefix}seed{seed}", *chosen, "--seed", seed, validates=False)
        for seed in dict.fromkeys(own.seeds or [config.seed])
    }
    # With no other held-out data, the rate has been chosen on the rows that the seeds are scored on.
    is_split = read_json(own.save / f"{prefix}seed{next(iter(runs))}" / ARGS_FILE)[SPLITS_KEY]
    results |= {f"seed {seed}" + ", validation" * bool(is_split): each for seed, each in runs.items()}

    score = main_score(next(iter(runs.values())))
    values = [each.scores[score] for each in runs.values()]
    summary = {
        "format_version": FORMAT_VERSION,
        "score": score,
        "lr": best if tried else None,
        "mean": statistics.fmean(values),
    }
    summary["runs"] = {name: each.scores | {INTERVALS_KEY: each.intervals} for name, each in results.items()}
    write_results(own.save, {RESULTS_FILE: json_text(summary)})
    rows = [
        (name, named := main_score(each), format_number(each.scores[named]), format_interval(each.intervals.get(named)))
        for name, each in results.items()
    ]
    log.info("\n%s", format_table(("run", "score", "value", "95% interval"), rows))
    if tried:
        is_at_end = len(tried) > 1 and best in (min(own.lrs), max(own.lrs))
        log.info("the best rate is %g%s", best, ". It is at an end of --lrs, so one beyond may be better" * is_at_end)
    spread = f", with a standard deviation of {statistics.stdev(values):.3g}" if len(values) > 1 else ""
    log.info("the mean %s is %.4g%s. The figures are in %s", score, summary["mean"], spread, own.save / RESULTS_FILE)
    return 0


def _best_rate(tried: dict[float, Evaluation], score: str, config: RunConfig) -> float:
    """A tie, as of an exact match of 0, goes to the loss, and then to the other scores."""
    names = [
        name for name in (score, "loss", *config.directions) if all(name in each.scores for each in tried.values())
    ]
    signs = {name: 1 if name == "loss" or config.direction_of(name) == "min" else -1 for name in names}
    return min(tried, key=lambda rate: [sign * tried[rate].scores[name] for name, sign in signs.items()])


def _validating(flags: list[str], config: RunConfig) -> list[object]:
    """Without the evaluation data, and so without its sources."""
    for setting in ("eval_data_path", "val_ratio", "export_best"):
        flags = without(flags, setting)
    best = ["--export-best", config.export_best.rpartition("/")[2]] if config.export_best else []
    return [
        *flags,
        *best,
        "--eval-data-path",
        "None",
        "--val-ratio",
        config.val_ratio or VALIDATION_SHARE,
        "--no-eval-first",
    ]
