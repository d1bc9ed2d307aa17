"""Several runs' curves, drawn over each other."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from tunebook.core.errors import InputError
from tunebook.evaluation.pages.chart import Chart, overlay

TITLES = {"loss": "Training loss", "reward": "Mean reward", "margin": "Margin of the chosen answers"}
HELD_OUT, LEAST_POINTS = "eval/", 3


def overlaid_curves(folders: Mapping[str, Path]) -> list[Chart]:
    """Of those that are runs, by their names. Scores are those for the evaluation data that a run had last."""
    series: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for name, folder in folders.items():
        if not (path := folder / "metrics.jsonl").is_file():
            continue
        try:
            lines = [*map(json.loads, path.read_bytes().split(b"\n")[:-1])]
        except ValueError:
            raise InputError(f"{path} is damaged") from None
        scored = [line for line in lines if any(key.startswith(HELD_OUT) for key in line)]
        for line in sorted(lines, key=lambda line: line["step"]):
            for key, value in line.items():
                is_score = key.startswith(HELD_OUT) and line.get("eval_set") == scored[-1].get("eval_set")
                if (is_score or key in TITLES) and isinstance(value, int | float):
                    series[TITLES.get(key) or f"Held-out {key.removeprefix(HELD_OUT)}"][name].append(
                        (line["step"], value)
                    )
    return [overlay(title, own) for title, own in series.items() if max(map(len, own.values())) >= LEAST_POINTS]
