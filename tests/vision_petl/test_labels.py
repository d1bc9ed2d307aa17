"""Several labels to a picture, class weights, and the scores of each class."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from transformers import AutoImageProcessor, AutoModelForImageClassification

import tunebook
from tests.helpers import assert_same_training, noise, read_json, read_lines, steps, write_lines
from tunebook.recipes.vision_petl.classifier import Classifier
from tunebook.recipes.vision_petl.config import Config
from tunebook.recipes.vision_petl.data import Preprocessor, open_splits
from tunebook.sources import find_source

CLASSES = ["dent", "rust", "scratch"]
LABELS = [["dent"], ["dent", "scratch"], [], ["rust", "scratch"], ["scratch"], ["dent", "rust", "scratch"], ["scratch"]]
MARKS = np.array([[name in own for name in CLASSES] for own in LABELS])


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for number in range(len(LABELS)):
        noise(folder / f"{number}.png", 40, 36, number)
    write_lines(folder / "lists.jsonl", [{"image": f"{n}.png", "labels": own} for n, own in enumerate(LABELS)])
    return folder


FORMS = {
    "joined": ("image,label", lambda own: [";".join(own)]),
    "commas": ("image,label", lambda own: ['"' + ", ".join(own) + '"']),
    "printed": ("image,label", lambda own: [f'"{own}"']),
    "rows": ("image,label", lambda own: own or [""]),
    "columns": ("filename, dent, rust, scratch", lambda own: [",".join(f" {name in own:d}" for name in CLASSES)]),
}


def label_sets(path, bases):
    config = Config(data_path=path, multi_label=True, val_ratio=0)
    dataset = open_splits(config, Preprocessor(config, find_source(str(bases / "vit"))))[0]
    assert dataset.classes == CLASSES
    return [dataset.load(index, 0).label for index in range(len(dataset))]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels(parts, bases, form):
    header, cells = FORMS[form]
    lines = [header, *(f"{n}.png,{cell}" for n, own in enumerate(LABELS) for cell in cells(own))]
    (parts / f"{form}.csv").write_text("\n".join(lines))
    assert label_sets(parts / f"{form}.csv", bases) == MARKS.tolist()


@pytest.mark.parametrize("cell", ["", "N/A", "2", "see the report"])
def test_a_cell_that_is_neither_0_nor_1_is_named(petl, parts, bases, cell):
    (data := parts / "odd.csv").write_text(f"image,dent,rust,scratch\n0.png,1,0,0\n1.png,0,{cell},1\n")
    printed = petl.refuses("check", "--load", bases / "vit", "--data-path", data, "--multi-label")
    assert f"line 3: its rust is {cell!r}, but a class's column holds 0 or 1" in printed


def test_a_picture_copied_into_two_class_folders_has_both(parts, bases, tmp_path):
    for number, own in enumerate(LABELS):
        for name in own:
            (tmp_path / name).mkdir(exist_ok=True)
            shutil.copy(parts / f"{number}.png", tmp_path / name)
    assert sorted(label_sets(tmp_path, bases)) == sorted(MARKS[MARKS.any(1)].tolist())


def flags_for(bases, data):
    flags = ["--load", bases / "vit", "--data-path", data, "--eval-data-path", data, "--no-augment", "--lr", 0.01]
    return [*flags, "--head-lr", 0.03, "--global-batch-size", 8, "--train-iters", 6, "--no-eval-each-epoch"]


@pytest.fixture(scope="module")
def run(petl, bases, parts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    petl(flags_for(bases, parts / "lists.jsonl"), "--multi-label", "--no-fit-head", "--save", folder)  # so it errs
    return folder


def test_loss_and_scores_are_those_of_transformers_and_scikit_learn(petl, run, parts):
    petl("export", "--load", run, "--merge")
    pictures = [Image.open(parts / f"{n}.png") for n in range(len(LABELS))]
    pixels = AutoImageProcessor.from_pretrained(run / "merged")(pictures, return_tensors="pt")
    stock = AutoModelForImageClassification.from_pretrained(run / "merged")(
        **pixels, labels=torch.tensor(MARKS).float()
    )
    probabilities, scores = stock.logits.sigmoid().detach().numpy(), read_json(run / "eval.json")
    said = probabilities >= 0.5
    expected = {
        "loss": stock.loss.item(),
        "map": 100 * metrics.average_precision_score(MARKS, probabilities),
        "macro_f1": 100 * metrics.f1_score(MARKS, said, average="macro"),
        "micro_f1": 100 * metrics.f1_score(MARKS, said, average="micro"),
        "exact_match": 100 * metrics.accuracy_score(MARKS, said),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4) and 0 < scores[
        "micro_f1"
    ] < 100
    for source in (run, run / "merged"):
        assert tunebook.load(source).predict(pictures[1])["prediction"] == [*np.array(CLASSES)[said[1]]]
    assert Classifier(run, "cpu").predict(pictures[1], 1)[0][0]["probability"] == pytest.approx(
        probabilities[1].max(), abs=1e-5
    )


def test_the_best_thresholds_give_the_best_f1(petl, run, parts, tmp_path):
    flags = ["eval", "--load", run, "--eval-data-path", parts / "lists.jsonl", "--save", tmp_path]
    petl(flags, "--thresholds", run / "per_class.json")
    before, after = read_json(run / "per_class.json"), read_json(tmp_path / "per_class.json")
    assert [after[name]["f1"] for name in CLASSES] == pytest.approx([before[name]["best_f1"] for name in CLASSES])
    assert after != before
    petl(flags, "--threshold", 0.001)
    assert all(row["prediction"] == CLASSES for row in read_lines(tmp_path / "predictions.jsonl"))
    (tmp_path / "own.json").write_text('{"dents": 0.3}')
    assert "does not have: dents" in petl.refuses(flags, "--thresholds", tmp_path / "own.json")


@pytest.mark.parametrize("is_multi", [False, True])
def test_balanced_weights_are_the_usual_ones_on_any_number_of_ranks(petl, bases, parts, tmp_path, is_multi):
    numbers = [0, 0, 0, 0, 1, 1, 2]
    rows = [{"image": str(parts / f"{n}.png"), "label": CLASSES[number]} for n, number in enumerate(numbers)]
    data = parts / "lists.jsonl" if is_multi else write_lines(tmp_path / "single.jsonl", rows)
    flags = [*flags_for(bases, data), *["--multi-label"] * is_multi]
    petl(flags, "--save", tmp_path / "start")
    flags += ["--load", tmp_path / "start", "--class-weights", "balanced", "--train-iters", 2]
    petl(flags, "--save", tmp_path / "one")
    logits = Classifier(tmp_path / "start", "cpu").logits([parts / f"{n}.png" for n in range(7)])
    if is_multi:
        marks = torch.tensor(MARKS).float()
        expected = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - marks).sum(0) / marks.sum(0))(logits, marks)
    else:
        weights = compute_class_weight("balanced", classes=np.arange(3), y=numbers)
        expected = torch.nn.CrossEntropyLoss(torch.tensor(weights).float())(logits, torch.tensor(numbers))
    assert steps(tmp_path / "one")[0] == pytest.approx(expected.item(), abs=1e-5)
    petl.on_ranks(2, [flags, "--micro-batch-size", 1, "--save", tmp_path / "two"])
    assert_same_training(tmp_path / "one", tmp_path / "two")


def test_each_class_has_precision_and_recall_and_a_missing_one_is_named(petl, job, photos, tmp_path):
    petl(job, "--save", tmp_path / "run")
    for name in ("cat", "dog"):
        shutil.copytree(photos / "train" / name, tmp_path / "two" / name)
    printed = petl("eval", "--load", tmp_path / "run", "--eval-data-path", tmp_path / "two", "--save", tmp_path)
    assert "no score covers them: émeu bird" in printed
    true, said = (
        [row[key] for row in read_lines(tmp_path / "predictions.jsonl")] for key in ("reference", "prediction")
    )
    expected = 100 * np.array(
        metrics.precision_recall_fscore_support(true, said, labels=["cat", "dog"], zero_division=0)[:3]
    )
    found = [
        [own[key] for own in read_json(tmp_path / "per_class.json").values()] for key in ("precision", "recall", "f1")
    ]
    np.testing.assert_allclose(found, expected)
    assert read_json(tmp_path / "eval.json")["macro_f1"] == pytest.approx(expected[2].mean())
    assert "trained without --multi-label" in petl.refuses(
        "eval", "--load", tmp_path / "run", "--multi-label", "--eval-data-path", photos
    )


def test_modelscopes_configuration_gives_its_freeze_cfg(petl, job, tmp_path):
    def configured(*patterns):
        parts = {"freeze_part": {"backbone": [""]}, "train_part": {"backbone": patterns, "head": []}}
        content = {
            "framework": "pytorch",
            "model": {"type": "vision-efficient-tuning", "freeze_cfg": parts},
            "train": {},
        }
        (tmp_path / "configuration.json").write_text(json.dumps(content, indent="\t"))
        return ["--config", tmp_path / "configuration.json", *job, "--save", tmp_path / "run"]

    printed = petl.refuses(configured("blocks.2.attn"))
    assert "'blocks.2.attn' matches no parameter" in printed and "vit.layers.2.attention.q_proj.lora_A" in printed
    assert "only its model.freeze_cfg is read" in petl(configured("layers.2.attention.q_proj.lora"))
    assert read_json(tmp_path / "run/parameters.json")["groups"]["lora"]["trainable"] == 2 * 8 * 32


def test_predict_gives_a_rows_labels_as_a_list(petl, bases, parts, tmp_path):
    petl(flags_for(bases, parts / "lists.jsonl"), "--multi-label", "--save", tmp_path / "run")
    petl("predict", "--load", tmp_path / "run", "--data-path", parts / "lists.jsonl", "--save", tmp_path / "out")
    assert [row["reference"] for row in read_lines(tmp_path / "out/predictions.jsonl")] == LABELS
