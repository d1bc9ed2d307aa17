"""Tables and images that a notebook holds give what their files give."""

import io

import numpy as np
import pandas
import pyarrow
import pytest
import torch
from PIL import Image

import tunebook
from tests.helpers import Recipe, noise, predictions, read_lines, steps, tensors, write_six_rows
from tunebook.cli.finding import import_recipe
from tunebook.data.in_memory import table_file

BRIEF = {"load": "tiny", "train_iters": 2, "device": "cpu", "num_workers": 0, "lr": 1e-3}
OWN = {
    "glm4v_moe": {"max_new_tokens": 2},
    "deepseek_ocr2": {"max_new_tokens": 2, "lora_rank": 2},
    "luke_squad": {},
    "vision_petl": {},
}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Starting another takes seconds. `test_train_from_python` does."""

    def run(recipe, verb, flags):
        assert import_recipe(recipe).main([verb, *flags]) == 0

    monkeypatch.setattr("tunebook.cli.api._run", run)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_six_rows(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("name", OWN)
def test_a_table_trains_as_its_file_does(name, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data[name].parent)
    rows = read_lines(data[name])
    for row, form in zip(rows, [Image.open, lambda path: np.asarray(Image.open(path)), str] * 2, strict=True):
        row |= {"image": form(row["image"])} if "image" in row else {}
        row |= {"images": [*map(form, row["images"])]} if "images" in row else {}
    for folder, given in (("file", data[name]), ("table", pandas.DataFrame(rows))):
        tunebook.train(name, data_path=given, save=tmp_path / folder, **BRIEF, **OWN[name])
    assert steps(tmp_path / "table") == steps(tmp_path / "file")
    assert table_file(rows, "rows") == table_file(pandas.DataFrame(rows), "frame")  # So the same rows resume.


def test_a_frames_gaps_and_index_keep_their_meaning():
    frame = pandas.DataFrame({"id": ["a", "b"], "label": [3, None], "when": pandas.to_datetime(["2024-03-07", None])})
    expected = [{"id": "a", "label": 3, "when": "2024-03-07 00:00:00"}, {"id": "b"}]
    found = read_lines(table_file(frame.set_index("id"), "frame"))
    assert found == expected and type(found[0]["label"]) is int
    assert read_lines(table_file(pyarrow.Table.from_pylist(expected[:1]), "table")) == expected[:1]
    with pytest.raises(tunebook.InputError, match="data_path, row 2: it holds a range"):
        tunebook.train("luke_squad", load="tiny", data_path=[{"a": 1}, {"a": range(2)}])


def test_a_data_set_gives_its_class_names_its_splits_and_its_images_own_bytes(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])})
    path = noise(tmp_path / "a.jpg", 20, 20)
    split = datasets.Dataset.from_dict({"image": [str(path)], "label": [1]}, features)
    found = read_lines(table_file(datasets.DatasetDict(train=split, test=split), "both"))
    assert found == [
        {"image": {"bytes": None, "path": str(path)}, "label": "dog", "split": own} for own in ("train", "test")
    ]


@pytest.fixture(scope="module")
def classifier(data, tmp_path_factory):
    run, file = tmp_path_factory.mktemp("run"), data["vision_petl"]
    Recipe("vision_petl")(
        "--load",
        "tiny",
        "--method",
        "lora",
        "--data-path",
        file,
        "--eval-data-path",
        file,
        "--train-iters",
        4,
        "--save",
        run,
    )
    return run


def test_evaluate_export_and_diff(classifier, data, tmp_path):
    merged = tunebook.export(classifier, tmp_path / "merged", merge=True)
    assert "classifier.weight" in tensors(merged)
    first, second = (
        tunebook.evaluate(model, data["vision_petl"], device="cpu", num_workers=0) for model in (classifier, merged)
    )
    assert first.folder != second.folder and predictions(second.folder) == predictions(classifier)
    assert second.scores["loss"] == pytest.approx(first.scores["loss"], abs=1e-5)
    assert tunebook.diff(first, second, save=tmp_path / "diff")["samples"] == 6


def test_a_setting_without_effect_is_an_error(classifier, tmp_path):
    for call in (
        lambda: tunebook.evaluate(classifier, "a.jsonl", lr=0.1),
        lambda: tunebook.export(classifier, tmp_path, epochs=2),
        lambda: tunebook.load(classifier, augment=False),
        lambda: tunebook.train("deepseek_ocr2", load="tiny", data_path="a.jsonl", temperature=1),
    ):
        with pytest.raises(tunebook.InputError, match="have no effect"):
            call()
    with pytest.raises(tunebook.InputError, match="does not use data_path"):
        tunebook.load(classifier, data_path="a.jsonl")


@pytest.mark.parametrize("name", ["vision_petl", "deepseek_ocr2", "glm4v_moe"])
def test_predict_takes_an_image_in_any_form(name, classifier, tmp_path):
    path = noise(tmp_path / "in/a.png", 40, 30)
    settings = {"recipe": name, "max_new_tokens": 2} if name != "vision_petl" else {}
    model = tunebook.load("tiny" if settings else classifier, device="cpu", **settings)
    pixels = np.array(Image.open(path))
    forms = [pixels, pixels / 255, torch.from_numpy(pixels).permute(2, 0, 1), io.BytesIO(path.read_bytes())]
    if name == "glm4v_moe":
        expected = model.predict("Q", images=path)
        found = [
            model.predict("Q", images=path.parent),
            *model.predict({"query": "Q", "image": form} for form in forms),
        ]
    else:
        expected = model.predict(path)
        [in_folder] = model.predict(path.parent)
        assert in_folder.pop("file") == path
        found = [in_folder, model.predict(pixels), *model.predict(iter(forms)), *model.predict(pixels[None])]
        found += model.predict(pandas.DataFrame({"image": [path]}))
        with pytest.raises(tunebook.InputError, match="Do not normalise it"):
            model.predict(pixels / 128 - 1)
    assert [each["confidence"] for each in found] == pytest.approx([expected["confidence"]] * len(found), abs=1e-5)
