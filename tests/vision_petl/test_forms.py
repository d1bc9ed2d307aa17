"""Pictures and labels as teams have them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import figures, noise, read_json, read_lines, steps, write_lines
from tunebook import InputError, digest, seeded
from tunebook.cli.parse import parse
from tunebook.core.files import file_digest
from tunebook.recipes.vision_petl.classifier import Classifier
from tunebook.recipes.vision_petl.config import Config
from tunebook.recipes.vision_petl.data import Preprocessor, open_splits
from tunebook.recipes.vision_petl.inputs.splits import choose_images
from tunebook.recipes.vision_petl.verbs import compare
from tunebook.sources import find_source


def write(root, entries):
    """Pictures, and text files as `name=content`."""
    for number, entry in enumerate(entries):
        name, is_text, content = entry.partition("=")
        (root / name).write_text(content, encoding="utf-8") if is_text else noise(root / name, 8, 8, number)
    return root


def table(root, labels):
    rows = [{"image": noise(root / f"{n}.png", 8, 8, n).name, "label": label} for n, label in enumerate(labels)]
    return write_lines(root / "rows.jsonl", rows)


def chosen(path, **settings):
    """Each side as `picture:label`."""
    *sides, _ = choose_images(Config(data_path=path, **{"val_ratio": 0} | settings))
    pictures = [[side.records[index] for index in range(len(side.records))] if side else [] for side in sides]
    return [" ".join(f"{picture.media.stem}:{picture.label}" for picture in side) for side in pictures]


FLAT = ["train/1.png", "train/2.png", "test/3.png"]
LAYOUTS = {
    "other names": ["Training/a/1.png", "Training/b/2.png", "Testing/a/3.png", "test-mixed/4.png"],
    "doubled": ["seg_train/seg_train/a/1.png", "seg_train/seg_train/b/2.png", "seg_test/seg_test/a/3.png", "x/4.png"],
    "wrapped": ["set/train/a/1.png", "set/train/b/2.png", "set/dev/a/3.png"],
    "classes first": ["a/train/1.png", "b/train/2.png", "a/test/3.png"],
    "test beside the classes": ["a/1.png", "b/2.png", "test/a/3.png"],
    "a column": ["1.png", "2.png", "3.png", "all.csv=image,label,data set\n1.png,a,train\n2.png,b,train\n3.png,a,test"],
    "flat validation": ["train/a/1.png", "train/b/2.png", "val/images/4.png", "test/a/3.png"],
    "metadata": [*FLAT, "train/metadata.csv=file_name,label\n1.png,a\n2.png,b", "test/y.csv=path,class\n3.png,a"],
    "lists": [*FLAT, "train_list.txt=train/1.png\ta\ntrain/2.png\tb", "val_list.txt=image label\ntest/3.png a"],
    "vtab": [
        *FLAT,
        "train800val200.txt=train/1.png a\ntrain/2.png b",
        "val200.txt=train/2.png b",
        "test.txt=test/3.png a",
    ],
    "tables": [*FLAT, "train.csv=image,label\ntrain/1.png,a\ntrain/2.png,b", "test.csv=image,label\ntest/3.png,a"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_are_found_wherever_they_are_written(tmp_path, layout):
    assert chosen(write(tmp_path, LAYOUTS[layout])) == ["1:a 2:b", "3:a"]


@pytest.mark.parametrize("classes", [("car", "train"), ("bullet train", "freight train"), ("null", "valid")])
def test_a_class_may_be_named_like_a_split_or_a_missing_value(tmp_path, classes):
    write(tmp_path, [f"{classes[0]}/1.png", f"{classes[1]}/2.png", "train_log.txt=loss"])
    assert chosen(tmp_path) == [f"1:{classes[0]} 2:{classes[1]}", ""]


def test_pictures_may_name_their_splits_unless_their_folder_does(tmp_path):
    names = ["a/train_1.png", "b/train_2.png", "a/test_3.png"]
    assert chosen(write(tmp_path / "set", names)) == ["train_1:a train_2:b", "test_3:a"]
    assert chosen(write(tmp_path / "train", names)) == ["test_3:a train_1:a train_2:b", ""]


def test_held_out_splits_alone_are_no_classes(tmp_path):
    with pytest.raises(InputError, match="holds no training rows"):
        chosen(write(tmp_path / "set", ["val/a/1.png", "val/b/2.png", "test/a/3.png"]))


def test_splits_without_labels_are_no_classes(tmp_path):
    with pytest.raises(InputError, match="train has no labels"):
        chosen(write(tmp_path, FLAT))


def test_a_list_takes_spaces_and_an_encoding(tmp_path):
    write(tmp_path, ["my 1.png", "2.png"])
    (tmp_path / "all.txt").write_text("my 1.png 合格 品\n2.png\tfile\n", encoding="gbk")
    assert chosen(tmp_path / "all.txt", encoding="gbk")[0] == "my 1:合格 品 2:file"


def test_spellings_of_a_label_are_one_class(petl, bases, tmp_path):
    path = table(tmp_path, ["rayé", "raye\u0301", "Rayé", "a b", "a\xa0 b", "1", "1.0", "e\u0301meu", ["Rayé"]])
    config = Config(data_path=path, val_ratio=0, similar_labels="keep")
    dataset = open_splits(config, Preprocessor(config, find_source(str(bases / "vit"))))[0]
    assert dataset.classes == ["1", "Rayé", "a b", "e\u0301meu", "rayé"]
    assert [dataset.load(index, 0).label for index in range(9)] == [4, 4, 1, 2, 2, 0, 0, 3, 1]
    printed = petl.refuses("check", "--load", bases / "vit", "--data-path", path)
    assert "are joined: Rayé and rayé" in printed and "a b (2)" in printed


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"label": "#N/A"}, "missing value"),
        ({"label": float("nan")}, "it has no label"),
        ({"label": ["a", "b"]}, "--multi-label"),
        ({"label": "['a', 'b']"}, "--multi-label"),
        ({"label": "b|a"}, "--multi-label"),
        ({"is_valid": True}, "--ignore-fields is_valid"),
    ],
)
def test_rows_that_would_teach_the_wrong_thing_are_bad(tmp_path, fields, problem):
    *rows, last = read_lines(table(tmp_path, ["a", "b", "tench, Tinca tinca", "a"]))
    path = write_lines(tmp_path / "rows.jsonl", [*rows, last | fields])
    with pytest.raises(InputError, match=f"line 4: .*{problem}"):
        chosen(path)
    assert chosen(path, on_bad_row="skip")[0] == "0:a 1:b 2:tench, Tinca tinca"


def test_a_picture_listed_with_two_labels_is_bad(tmp_path):
    write(tmp_path, ["1.png", "2.png", "all.csv=image,label\n1.png,a\n2.png,b\n1.png,b"])
    with pytest.raises(InputError, match="listed with the labels a, b"):
        chosen(tmp_path / "all.csv")


def test_the_samples_and_the_fingerprint_are_those_of_stored_runs(bases, tmp_path):
    path, expected = table(tmp_path, "ab" * 10), []
    for start, name in enumerate("ab"):
        with seeded(42, "split", name):
            expected += (start + 2 * torch.randperm(10))[2:5].tolist()
    config = Config(data_path=path, samples_per_class=3)
    dataset = open_splits(config, Preprocessor(config, find_source(str(bases / "vit"))))[0]
    assert dataset.fingerprint == digest(digest(file_digest(path), []), sorted(expected))


def test_validation_takes_a_fifth_of_each_class_also_beside_a_test_set(tmp_path):
    data = table(tmp_path, "abcdefgh" * 5)
    _, held_out, classes = choose_images(Config(data_path=data, eval_data_path=data, allow_overlap=True, validate=True))
    assert held_out.counts() == dict.fromkeys(classes, 1)


def test_a_quick_trial_may_miss_a_class(tmp_path):
    training, held_out, classes = choose_images(Config(data_path=table(tmp_path, "abcdefgh" * 3), max_samples=2))
    assert {side.records[index].label for side in (training, held_out) for index in range(2)} == set(classes)


def test_each_source_has_its_loss_and_its_scores(petl, bases, photos, tmp_path):
    own = write(tmp_path / "own", ["cat/1.png", "dog/2.png"])
    flags = ["--load", bases / "vit", "--data-path", photos / "train", own, "--global-batch-size", 11, "--epochs", 1.5]
    flags += ["--no-augment", "--micro-batch-size", 11, "--allow-overlap"]
    petl(flags, "--eval-data-path", photos / "test", own, "--save", tmp_path / "run")
    total, first, second = (steps(tmp_path / "run", key)[1] for key in ("loss", "loss/train", "loss/own"))
    assert 11 * total == pytest.approx(9 * first + 2 * second)
    after_one_step = next(line for line in read_lines(tmp_path / "run/metrics.jsonl") if "loss" not in line)
    assert second == pytest.approx(next(value for key, value in after_one_step.items() if key.endswith("own/loss")))
    petl("eval", "--load", tmp_path / "run", "--eval-data-path", own, "--save", tmp_path / "alone")
    scores, alone = read_json(tmp_path / "run/eval.json"), figures(tmp_path / "alone", intervals=False)
    assert alone.pop("trained_on") == scores["trained_on"] == 2
    assert {name: scores[f"own/{name}"] for name in alone} == pytest.approx(alone, abs=1e-6)  # in other batches
    assert scores["samples"] == 5


def test_the_white_level_is_found_and_travels_with_the_run(petl, bases, tmp_path):
    for number in range(4):
        values = np.random.default_rng(number).integers(0, 256, (8, 8))
        for folder, pixels in (("8", values.astype(np.uint8)), ("12", np.rint(values * 4095 / 255).astype(np.uint16))):
            (tmp_path / folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / folder / "ab"[number % 2] / f"{number}.png")
    flags = ["--load", bases / "vit", "--data-path", tmp_path / "12", "--epochs", 2, "--lr", 0.1, "--save"]
    for verb in ("check", "train"):
        assert "nearly black" not in petl(verb, flags, tmp_path / "run")

    classifier, names = Classifier(tmp_path / "run/export", "cpu"), ["a/0.png", "a/2.png", "b/1.png", "b/3.png"]
    expected = classifier.predict([tmp_path / "8" / name for name in names])
    assert classifier.predict([tmp_path / "12" / name for name in names]) == expected
    petl("predict", "--load", tmp_path / "run/export", "--images", tmp_path / "12", "--save", tmp_path / "said")
    assert [row["top"] for row in read_lines(tmp_path / "said/predictions.jsonl")] == expected


def test_check_takes_the_inputs_of_predict_and_lists_unused_fields(petl, bases, tmp_path):
    write(tmp_path, ["1.png", "2.png", "new.csv=image,camera\n1.png,left"])
    flags = ["check", "--load", bases / "vit"]
    assert "2 usable" in petl(flags, "--images", tmp_path)
    assert "camera (1)" in petl(flags, "--data-path", tmp_path / "new.csv", "--unlabelled")
    assert "--columns THEIRS=label" in petl.refuses(flags, "--data-path", tmp_path / "new.csv")


def test_compare_hands_the_data_settings_to_each_run(tmp_path):
    flags = "--data-path a b --eval-data-path c d --data-weights 1 0.5 --columns y=label --ignore-fields x"
    flags += " --encoding gbk --max-samples 9 --white-level 4095 --epochs 0.5 --no-eval-each-epoch --load tiny"
    folder = Path(compare.__file__).parent
    config = parse(Config, ["train"], flags.split(), folder).config
    protocol = compare._settle_protocol(config, tmp_path)
    child = parse(Config, ["train"], ["--config", str(protocol)], folder).config
    assert vars(child) == vars(config) | {"config": protocol}
