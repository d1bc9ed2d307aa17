"""The steps of docs/fields.md, with granite-docling on real receipts. The same command goes on where it stopped."""

import argparse
import html
import json
import random
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tunebook
from material import Row, inputs_folder, read_rows, required_data, write_rows
from reading import MODEL

LABELS_AT_A_TIME = 20


class Receipts:
    def __init__(self, data: Path, folder: Path, dtype: str) -> None:
        self.rows = [row | {"image": str(data / row["image"])} for row in read_rows(data / "fields_train.jsonl")]
        self.test = ["--eval-data-path", data / "fields_test.jsonl"]
        self.folder, self.dtype = folder, dtype

    def run(self, name: str, *flags: object) -> Path:
        command = [sys.executable, "-m", "tunebook", "any_vlm", *flags, "--dtype", self.dtype]
        subprocess.run([*map(str, command), "--save", self.folder / name], check=True)
        return self.folder / name

    def train(self, name: str, rows: Sequence[Row], *flags: object) -> Path:
        write_rows(labels := self.folder / f"{name}.jsonl", rows)
        return self.run(name, "--config", "lora", "--load", MODEL, "--data-path", labels, *self.test, *flags)

    def tune_on_all(self) -> None:
        run = self.train("all", self.rows)
        evaluations = {"before, with the schema": run / "before-training", "after, with the schema": run}
        for name, model in {"before": MODEL, "after": run}.items():
            evaluations[f"{name}, without"] = self.run(name, "eval", "--load", model, "--schema", "none", *self.test)
        for name, folder in evaluations.items():
            scores = json.loads((folder / "eval.json").read_text())
            print(name, {key: value for key, value in scores.items() if key.startswith(("valid_json", "field"))})
        print_doubts(read_rows(run / "predictions.jsonl"))

    def choose_labels(self) -> None:
        """The data's true labels stand in for a person's corrections."""
        shuffled = random.Random(0).sample(self.rows, len(self.rows))
        first, pool = shuffled[:LABELS_AT_A_TIME], shuffled[LABELS_AT_A_TIME:]
        start, images = self.train("first", first, "--no-eval-first"), [row["image"] for row in pool]
        review = self.run("review", "review", "--load", start, "--images", *images, "--count", LABELS_AT_A_TIME)
        page = html.unescape((review / "review.html").read_text(encoding="utf-8"))
        more = {"random": pool[:LABELS_AT_A_TIME], "doubted": [row for row in pool if json.dumps(row["image"]) in page]}
        assert len(more["doubted"]) == LABELS_AT_A_TIME
        runs = [self.train(name, first + rows, "--no-eval-first") for name, rows in more.items()]
        for one, other in [(start, runs[0]), (start, runs[1]), runs]:
            scores = tunebook.diff(one, other, save=self.folder / "diff")["scores"]
            print(f"{one.name} to {other.name}:", scores["field_f1"])


def print_doubts(predictions: Sequence[Row]) -> None:
    """An invalid output has no confidences, and all its fields count as the least sure."""
    fields = [
        (row["confidences"].get(name, 0), (row["values"] or {}).get(name) != value)
        for row in predictions
        for name, value in json.loads(row["reference"]).items()
    ]
    wrong = [is_wrong for _, is_wrong in sorted(fields)]
    print(f"the less sure half of {len(wrong)} fields holds {sum(wrong[: len(wrong) // 2])} of {sum(wrong)} wrong ones")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options = parser.parse_args()
    data = required_data()
    with inputs_folder(options.keep, "fields") as folder:
        receipts = Receipts(data / "ocr/sroie", folder, options.dtype)
        receipts.tune_on_all()
        receipts.choose_labels()


if __name__ == "__main__":
    main()
