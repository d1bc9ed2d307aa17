"""Flipped labels in real pictures are named in doubtful_labels.jsonl, and few others."""

import random

import pytest

from tests.helpers import read_lines, write_lines


@pytest.mark.scale
def test_flipped_labels_are_found(petl, real_data, tmp_path):
    generator, flipped = random.Random(0), {}
    for split in ("train", "test"):
        files = sorted((real_data / "images/clothing10" / split).glob("*/*"))
        classes = sorted({file.parent.name for file in files})
        flipped[split] = set(generator.sample(files, len(files) // 10))
        others = {name: [other for other in classes if other != name] for name in classes}
        labels = [generator.choice(others[f.parent.name]) if f in flipped[split] else f.parent.name for f in files]
        write_lines(
            tmp_path / f"{split}.jsonl", [{"image": str(f), "label": own} for f, own in zip(files, labels, strict=True)]
        )
    data = ["--data-path", tmp_path / "train.jsonl", "--eval-data-path", tmp_path / "test.jsonl"]
    probe = ["--method", "linear", "--no-augment", "--no-fit-head"]
    petl("--load", "facebook/dinov2-small", data, probe, "--save", tmp_path / "test")
    petl(
        "eval", "--load", tmp_path / "test", "--eval-data-path", tmp_path / "train.jsonl", "--save", tmp_path / "train"
    )
    for split, expected in flipped.items():
        named = read_lines(tmp_path / split / "doubtful_labels.jsonl")
        found = len({row["id"] for row in named} & {*map(str, expected)})
        print(f"{split}: {len(named)} named, which hold {found} of the {len(expected)} flipped")
        assert found >= 0.9 * len(named) >= 10
        rows = sorted(read_lines(tmp_path / split / "predictions.jsonl"), key=lambda row: -row["label_doubt"])
        assert len({row["id"] for row in rows[: len(expected)]} & {*map(str, expected)}) >= 0.8 * len(expected)
