import json
import shutil
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.helpers import figures, noise, read_json, read_lines, write_lines
from tunebook.recipes.vision_petl.classifier import Classifier
from tunebook.recipes.vision_petl.config import Config
from tunebook.recipes.vision_petl.data import Preprocessor, open_splits
from tunebook.recipes.vision_petl.evaluate import score
from tunebook.sources.models import find_source


def splits(bases, path, **settings):
    config = Config(data_path=path, **{"augment": False} | settings)
    return open_splits(config, Preprocessor(config, find_source(str(bases / "vit"))))


def contents(dataset):
    samples = [dataset.load(index, 0) for index in range(len(dataset))]
    return [(dataset.classes[sample.label], sample.inputs.sum().item()) for sample in samples]


@pytest.mark.parametrize("form", ["csv", "excel", "tsv", "jsonl", "vtab", "parquet"])
def test_every_form_gives_the_same_samples(bases, photos, tmp_path, form):
    root = shutil.copytree(photos / "train", tmp_path / "pictures")
    (root / "émeu bird").rename(root / "emu")
    pairs = [(str(path.relative_to(tmp_path)), path.parent.name) for path in sorted(root.glob("*/*.png"))]
    path = tmp_path / {"excel": "list.csv", "vtab": "train800val200.txt"}.get(form, f"list.{form}")
    if form == "jsonl":
        write_lines(path, [{"image": image, "label": label} for image, label in pairs])
    elif form == "parquet":
        names = sorted({label for _, label in pairs})
        rows = [
            {"image": {"bytes": (tmp_path / image).read_bytes(), "path": None}, "label": names.index(label)}
            for image, label in pairs
        ]
        described = json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata={"huggingface": described}), path)
    elif form == "excel":
        lines = [
            "My images;",
            ";",
            "Label; Image Path",
            *(f"{label} ;{image}".replace("/", "\\") for image, label in pairs),
        ]
        path.write_text("\r\n".join(lines), encoding="utf-16", newline="")
    else:
        separator = {"csv": ",", "tsv": "\t", "vtab": " "}[form]
        path.write_text(
            "".join(separator.join(pair) + "\n" for pair in [("image", "label")] * (form != "vtab") + pairs)
        )
    found = splits(bases, tmp_path if form == "vtab" else path, val_ratio=0)[0]
    assert contents(found) == contents(splits(bases, root, val_ratio=0)[0])


def test_the_split_is_stratified_fixed_and_disjoint(bases, tmp_path):
    for name, count in {"2": 10, "10": 20, "1": 1}.items():
        for number in range(count):
            noise(tmp_path / name / f"{number}.png", 8, 8, 100 * count + number)
    training, held_out = splits(bases, tmp_path)
    assert training.classes == ["1", "2", "10"]
    assert Counter(label for label, _ in contents(held_out)) == {"2": 2, "10": 4}
    assert sorted([*training.records.positions, *held_out.records.positions]) == list(range(31))
    assert contents(splits(bases, tmp_path, seed=1)[1]) == contents(held_out)
    few, same_held_out = splits(bases, tmp_path, samples_per_class=3)
    assert len(few) == 7 and contents(same_held_out) == contents(held_out)


def test_augmentation_depends_on_the_epoch_and_nothing_else(bases, photos):
    training, held_out = splits(bases, photos, augment=True, crop_scale=(0.5,))
    assert torch.equal(training.load(0, 1).inputs, training.load(0, 1).inputs)
    assert not torch.equal(training.load(0, 1).inputs, training.load(0, 2).inputs)
    assert torch.equal(held_out.load(0, 1).inputs, held_out.load(0, 2).inputs)


def test_a_class_only_in_evaluation_is_an_error(petl, job, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    noise(root / "test/zebra/0.png", 8, 8)
    for verb in ("train", "check"):
        assert "training does not have: zebra" in petl.refuses(
            verb, job, "--data-path", root, "--save", tmp_path / "run"
        )


def test_scores():
    ranked = [("a", "a", 1), ("a", "b", 5), ("a", "b", 6), ("c", "c", 1)]
    rows = [{"reference": true, "prediction": said, "reference_rank": rank, "loss": 0} for true, said, rank in ranked]
    result = score(rows, ["a", "b", "c"])
    expected = {"top1": 50, "top5": 75, "mean_class_top1": 200 / 3, "macro_f1": (50 + 100) / 2, "loss": 0, "samples": 4}
    assert result.scores == pytest.approx(expected)
    assert result.files["confusion.json"]["matrix"] == [[1, 2, 0], [0, 0, 0], [0, 0, 1]]


def test_eval_predict_and_python_agree_after_the_run_moves(petl, photos, tmp_path):
    petl("--load", "tiny", "--data-path", photos, "--epochs", 2, "--save", tmp_path / "first")
    run = (tmp_path / "first").rename(tmp_path / "moved")
    petl("eval", "--load", run, "--eval-data-path", photos, "--save", tmp_path / "eval")
    # Training skips the tokens that the head does not read, which changes the loss in its last digit.
    scores, again = (figures(folder, intervals=False) for folder in (run, tmp_path / "eval"))
    assert again == pytest.approx(scores, abs=1e-6) and scores["top5"] == 100
    assert figures(tmp_path / "eval") == pytest.approx(figures(run), rel=1e-5)  # An interval magnifies that digit.
    petl("predict", "--load", run / "export", "--images", photos / "test", "--top-k", 2, "--save", tmp_path / "predict")
    assert '<table class="confusion">' in (run / "report.html").read_text(encoding="utf-8")
    rows = read_lines(tmp_path / "predict/predictions.jsonl")
    assert [row["top"] for row in rows] == Classifier(run, "cpu").predict([row["id"] for row in rows], top_k=2)
    assert "bare backbone" in petl.refuses(
        "predict", "--load", "tiny", "--images", photos, "--save", tmp_path / "predict"
    )


def test_compare_resumes_and_keeps_one_protocol(petl, job, tmp_path):
    flags = ["compare", *job, "--save", tmp_path]
    petl(flags, "--method", "linear")
    printed = petl(flags, "--method", "linear", "lora:2+bitfit")
    assert "=== linear" not in printed and "=== lora-2+bitfit" in printed
    results = read_json(tmp_path / "compare.json")["results"]
    assert (
        results[0]["trainable"] == 99 and results[1]["top1"] == read_json(tmp_path / "lora-2+bitfit/eval.json")["top1"]
    )
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert "another --seed" in petl.refuses(flags, "--seed", 1)
