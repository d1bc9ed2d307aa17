"""The results of `compare`: each method's means and intervals, as rows, a table and a plot."""

import math
import statistics
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit

from tunebook import format_table, new_file, read_json
from tunebook.training import Evaluation, Measure, difference_interval, read_metrics

from ..config import Config

MethodScores = dict[str, Any]


def main_score(config: Config) -> str:
    return "micro_f1" if config.multi_label else "top1"


def summarise(runs: dict[str, list[Path]], score: str) -> list[MethodScores]:
    """A row for each method, from its runs with different seeds."""
    rows: dict[str, MethodScores] = {}
    for method, own in runs.items():
        figures = [*map(_figures, own)]
        means = {
            name: statistics.mean(each[name] for each in figures)
            for name in figures[0]
            if all(isinstance(each.get(name), int | float) for each in figures)
        }
        values = [each[score] for each in figures]
        rows[method] = {"method": method} | (figures[0] if len(own) == 1 else means | {"by_seed": values})
        rows[method]["seed_margin"] = seed_margin(values)
    best = max(rows, key=lambda method: rows[method][score])
    if all((run / "sample_scores.json").is_file() for own in runs.values() for run in own):  # Early runs wrote none.
        for method in rows.keys() - {best}:
            margins = rows[best]["seed_margin"] or 0, rows[method]["seed_margin"] or 0
            rows[method]["behind_best"] = rows[best][score] - rows[method][score]
            images = _image_margin(runs[method], runs[best], score)
            rows[method]["behind_best_margin"] = None if images is None else math.hypot(images, *margins)
    return [*rows.values()]


def seed_margin(values: list[float]) -> float | None:
    """Half of Student's 95% interval of their mean."""
    count = len(values)
    return float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count) if count > 1 else None


def _image_margin(runs: list[Path], others: list[Path], score: str) -> float | None:
    """Half of the 95% interval of the two methods' difference, over other draws of the held-out images."""

    def mean_measure(evaluations: list[Evaluation]) -> Measure:
        values, weights = np.mean([each.measures[score].arrays() for each in evaluations], axis=0).tolist()
        return replace(evaluations[0].measures[score], values=values, weights=weights)

    first, second = ([*map(Evaluation.read, own)] for own in (runs, others))
    interval = difference_interval(
        mean_measure(first), mean_measure(second), [each.group for each in first[0].subjects]
    )
    return None if interval is None else (interval[1] - interval[0]) / 2


def _figures(run: Path) -> MethodScores:
    steps = [line for line in read_metrics(run / "metrics.jsonl") if "loss" in line]
    return {
        "lr": read_json(run / "args.json")["settings"]["lr"],
        "trainable": read_json(run / "parameters.json")["trainable"],
        **read_json(run / "eval.json"),
        "train_seconds": sum(line["seconds"] for line in steps),
        "samples_per_s": statistics.median(line["samples_per_s"] for line in steps),
        "peak_memory_gib": max(line["peak_memory_gib"] for line in steps),
    }


def table(results: list[MethodScores], score: str) -> str:
    """The best first."""

    def spread(value: float | None, margin: float | None) -> str:
        return "" if value is None else f"{value:.1f}" + (f" ± {margin:.1f}" if margin is not None else "")

    lines = [
        [
            *(row["method"], f"{row['trainable']:,}", f"{row['lr']:g}", spread(row[score], row["seed_margin"])),
            spread(row.get("behind_best"), row.get("behind_best_margin")),
            *(f"{row['train_seconds']:.0f}", f"{row['peak_memory_gib']:.2f}"),
        ]
        for row in sorted(results, key=lambda row: -row[score])
    ]
    titles = ["method", "trainable", "lr", score, "behind_best", "train_seconds", "peak_memory_gib"]
    return format_table(titles, lines, markdown=True)


def plot(results: list[MethodScores], score: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for row, marker in zip(results, cycle("osD^vPX"), strict=False):
        label = f"{row['method']}: {row['train_seconds']:.0f} s, {row['peak_memory_gib']:.1f} GiB"
        axes.errorbar(row["trainable"], row[score], row["seed_margin"], fmt=marker, markersize=8, label=label)
    axes.set(xscale="log", xlabel="trainable parameters, head included", ylabel=f"{score} (%)")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", title="training time, peak memory", frameon=False)
    with new_file(path) as hidden:
        figure.savefig(hidden, format="png", dpi=110)
