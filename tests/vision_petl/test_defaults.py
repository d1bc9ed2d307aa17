"""What a run does with no flags but the model, the method and the data; rejecting; and adding a class."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    BitImageProcessor,
    ConvNextImageProcessor,
    DeiTImageProcessor,
    MobileViTImageProcessor,
    TimmWrapperImageProcessor,
)

import tunebook
from tests.helpers import assert_same_training, edit_json, noise, predictions, read_json, read_lines, tensors
from tunebook import InputError
from tunebook.evaluation.diff import diff
from tunebook.recipes.vision_petl.classifier import Classifier
from tunebook.recipes.vision_petl.config import Config
from tunebook.recipes.vision_petl.inputs.splits import choose_images
from tunebook.recipes.vision_petl.model.view import process, reframed
from tunebook.recipes.vision_petl.verbs.plain_view import plain_view
from tunebook.recipes.vision_petl.verbs.standalone import open_image, to_pixels

COLOURS = {"blue": (60, 60, 200), "green": (60, 200, 60), "red": (200, 60, 60)}
BETWEEN, NONE = (130, 130, 60), "none of these"


def paint(folder, counts, seed=0):
    """Each image is a smooth random one, mixed with its class's colour."""
    generator = np.random.RandomState(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = 0.5 * generator.randint(256, size=(3, 3, 3)) + 0.5 * np.array(COLOURS.get(name, BETWEEN))
            Image.fromarray(pixels.astype(np.uint8)).resize((40, 36)).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    paint(folder / "train", {"blue": 3, "green": 12, "red": 3})
    paint(folder / "test", dict.fromkeys(COLOURS, 10), seed=1)
    for split in ("train", "test"):
        shutil.copytree(folder / split, folder.with_name("two") / split, ignore=shutil.ignore_patterns("blue"))
    return folder


@pytest.fixture(scope="module")
def two_classes(petl, bases, colours, tmp_path_factory):
    run = tmp_path_factory.mktemp("two-classes")
    petl("--load", bases / "vit", "--data-path", colours.with_name("two"), "--train-iters", 2, "--save", run)
    return run


def test_a_mark_at_the_left_or_right_edge_is_learned(petl, bases, tmp_path):
    for number in range(10):
        image = Image.new("RGB", (90, 60), (100 + 12 * number, 220 - 12 * number, 150))
        image.paste("black", (0, 0, 12, 60))
        for name, own in (("left", image), ("right", ImageOps.mirror(image))):
            (tmp_path / "set" / name).mkdir(exist_ok=True, parents=True)
            own.save(tmp_path / "set" / name / f"{number}.png")
    petl("--load", bases / "dinov2", "--method", "linear", "--data-path", tmp_path / "set", "--save", tmp_path / "run")
    assert read_json(tmp_path / "run/eval.json")["top1"] == 100
    assert read_json(tmp_path / "run/args.json")["total_steps"] == 50
    assert sum("eval/top1" in line for line in read_lines(tmp_path / "run/metrics.jsonl")) == 10


@pytest.mark.parametrize("scale", [0.01, 100])
def test_a_probe_matches_scikit_learn_whatever_the_size_of_the_features(petl, bases, colours, tmp_path, scale):
    model, processor = AutoModel.from_pretrained(bases / "vit"), AutoImageProcessor.from_pretrained(bases / "vit")

    test = paint(tmp_path / "test", dict.fromkeys(COLOURS, 50), seed=2)  # so that one image is less than 2 points

    def features(folder):
        files = sorted(folder.glob("*/*"))
        tokens = model(**processor([*map(Image.open, files)], return_tensors="pt")).last_hidden_state
        return tokens[:, 0].detach(), [file.parent.name for file in files]

    expected = 100 * LogisticRegression().fit(*features(colours / "train")).score(*features(test))
    for weight in model.layernorm.parameters():
        weight.data *= scale
    for part in (model, processor):
        part.save_pretrained(tmp_path / "base")
    data = ["--data-path", colours / "train", "--eval-data-path", test, "--no-eval-each-epoch"]
    petl("--load", tmp_path / "base", "--method", "linear", data, "--save", tmp_path / "run")
    assert read_json(tmp_path / "run/eval.json")["top1"] >= expected - 2 > 50


def test_a_classifier_from_elsewhere_keeps_its_own_view(bases, tmp_path):
    model = AutoModelForImageClassification.from_pretrained(bases / "dinov2", num_labels=3)
    processor, image = AutoImageProcessor.from_pretrained(bases / "dinov2"), noise(tmp_path / "a.png", 90, 40)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    expected = model(**processor(Image.open(image), return_tensors="pt")).logits.softmax(1).max().item()
    found = tunebook.load(tmp_path / "model", recipe="vision_petl", device="cpu").predict(image)["confidence"]
    assert found == pytest.approx(expected, abs=1e-6)


def test_labels_that_differ_in_case_need_an_answer(petl, job, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    noise(root / "train/Cat/a.png", 40, 36, 50)
    flags = [*job, "--data-path", root, "--save", tmp_path / "run"]
    for verb in ("train", "check"):
        assert "Cat and cat. Add --similar-labels merge" in petl.refuses(verb, flags)
    assert choose_images(Config(data_path=root, similar_labels="keep"))[2] == ["Cat", "cat", "dog", "émeu bird"]
    (root / "test/dog").rename(root / "test/DOG")
    petl(flags, "--similar-labels", "merge")
    petl("eval", "--load", tmp_path / "run", "--eval-data-path", root, "--save", tmp_path / "eval")
    references = {row["reference"] for row in read_lines(tmp_path / "eval/predictions.jsonl")}
    assert (
        read_json(tmp_path / "run/export/tuning.json")["classes"] == sorted(references) == ["cat", "dog", "émeu bird"]
    )


def labels_in(folder, name, text, **settings):
    for number in range(4):
        noise(folder / f"{number}.png", 8, 8, number)
    (folder / name).write_text(text)
    return choose_images(Config(data_path=folder / name, val_ratio=0, **settings))[0].labels


def test_a_column_for_each_class_gives_one_label(tmp_path):
    table = "filename, glass, metal,group\n0.png, 1, 0,a\n1.png, 0, 1,b\n"
    assert labels_in(tmp_path, "_classes.csv", table) == [("glass",), ("metal",)]
    for row, cause in (("2.png,1,1,c", "the labels glass, metal"), ("2.png,0,0,c", "0 in the column of every class")):
        with pytest.raises(InputError, match=f"{cause}.*--multi-label"):
            labels_in(tmp_path, "_classes.csv", table + row)
    with pytest.raises(InputError, match="may be a class or the groups"):
        labels_in(tmp_path, "tags.csv", "image,person,dog,group\n0.png,1,0,1\n1.png,0,1,0\n", multi_label=True)


def test_a_list_may_give_several_class_numbers(tmp_path):
    found = labels_in(tmp_path, "list.txt", "0.png 4 0\n1.png 2\n2.png 1\t0\n3.png hot dog\n", multi_label=True)
    assert found == [("4", "0"), ("2",), ("1", "0"), ("hot dog",)]
    for text, multi_label in (("0.png 4 0\n1.png 4\n2.png 0", False), ("0.png cat dog\n1.png cat\n2.png dog", True)):
        with pytest.raises(InputError, match="made of other labels"):
            labels_in(tmp_path, "list.txt", text, multi_label=multi_label)


def test_reject_uses_the_threshold_of_the_validation_data(petl, two_classes, colours, tmp_path):
    rows, threshold = (
        read_lines(two_classes / "predictions.jsonl"),
        read_json(two_classes / "export/tuning.json")["reject_threshold"],
    )
    right = [row["confidence"] for row in rows if row["prediction"] == row["reference"]]
    assert np.mean(np.array(right) >= threshold) >= 0.95 > np.mean(np.array(right) >= threshold + 2e-4)

    shutil.copytree(colours.with_name("two") / "test", mixed := tmp_path / "mixed")
    paint(mixed, {"between": 10})
    petl("export", "--load", two_classes, "--merge", "--save", tmp_path / "merged")
    petl("eval", "--load", tmp_path / "merged", "--eval-data-path", mixed, "--reject", "--save", tmp_path)
    rows, scores = read_lines(tmp_path / "predictions.jsonl"), read_json(tmp_path / "eval.json")
    said = [row["top"][0]["class"] if row["confidence"] >= threshold else NONE for row in rows]
    true = [NONE] * 10 + ["green"] * 10 + ["red"] * 10
    assert predictions(tmp_path) == said and NONE in said and [row["reference"] for row in rows] == true
    assert scores["top1"] == pytest.approx(100 * np.mean(np.array(said) == true))
    assert (scores["unknown_rejected"], scores["known_rejected"]) == (
        10 * said[:10].count(NONE),
        5 * said[10:].count(NONE),
    )

    files = [row["id"] for row in rows]
    assert [each["prediction"] for each in tunebook.load(two_classes, reject=True).predict(files)] == said
    flags = ["predict", "--load", two_classes / "checkpoints/step-2", "--images", *files, "--save", tmp_path / "out"]
    assert "has no threshold" in petl.refuses(flags, "--reject")
    assert "no effect" in petl.refuses(flags, "--reject-threshold", threshold)
    petl(flags, "--reject", "--reject-threshold", threshold)
    assert predictions(tmp_path / "out") == said


def test_a_class_is_added_to_a_run(petl, two_classes, colours, tmp_path):
    flags = [
        "--load",
        two_classes,
        "--train-iters",
        1,
        "--lr",
        1e-9,
        "--head-lr",
        1e-9,
        "--save",
        run := tmp_path / "run",
    ]
    assert "give the earlier images too" in petl.refuses(flags, "--data-path", paint(tmp_path / "new", {"blue": 4}))
    petl(flags, "--data-path", colours)
    assert read_json(run / "export/tuning.json")["classes"] == ["green", "red", "blue"]
    for name, before in tensors(two_classes / "export").items():
        torch.testing.assert_close(tensors(run / "export")[name][: len(before)], before)
    assert read_json(run / "per_class.json")["blue"]["recall"] > 0
    image = colours / "test/blue/0.png"
    torch.testing.assert_close(
        *(Classifier(run / each, "cpu").logits(image) for each in ("export", "checkpoints/step-1"))
    )

    diff([two_classes, run], tmp_path / "diff")
    found, rows = read_json(tmp_path / "diff/diff.json"), read_lines(run / "predictions.jsonl")
    kept = [row["prediction"] == row["reference"] for row in rows if row["reference"] != "blue"]
    assert found["samples"] == 20 and found["scores"]["top1"]["b"] == pytest.approx(100 * np.mean(kept))


def test_a_run_that_recorded_no_such_settings_resumes_as_it_began(petl, job, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    noise(root / "train/Cat/a.png", 40, 36, 50)
    flags, earlier = (
        [*job, "--data-path", root],
        ["--no-whole-image", "--mirror", "--no-fit-head", "--similar-labels", "keep"],
    )
    petl(flags, earlier, "--save", tmp_path / "whole")
    petl(flags, earlier, "--stop-at-step", 1, "--save", tmp_path / "run")
    names = ("whole_image", "mirror", "fit_head", "similar_labels", "left_to_data")
    edit_json(tmp_path / "run/args.json", lambda args: [args["settings"].pop(name) for name in names])
    petl(flags, "--save", tmp_path / "run")
    assert_same_training(tmp_path / "run", tmp_path / "whole")


def odd_files(folder):
    """As phones, editors and cameras write them."""
    image, turned = Image.open(noise(folder / "plain.png", 6, 4)).resize((90, 60)), Image.Exif()
    turned[0x0112] = 6
    image.save(folder / "turned.jpg", exif=turned)
    Image.merge("RGBA", [*image.split(), image.split()[0]]).save(folder / "clear.png")
    image.convert("P").save(folder / "palette.png", transparency=0)
    image.convert("CMYK").save(folder / "print.jpg")
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(np.asarray(image.convert("L"), np.float32) / 255).save(folder / "float.tif")
    pytest.importorskip("pillow_heif").from_pillow(image).save(folder / "phone.heic")
    return sorted(folder.iterdir())


def test_the_cards_open_images_as_predict_does(tmp_path):
    for path in odd_files(tmp_path):
        assert np.array_equal(open_image(path), tunebook.data.load_image(path)), path


@pytest.mark.parametrize("whole_image", [False, True])
@pytest.mark.parametrize(
    "processor",
    [
        BitImageProcessor(size={"shortest_edge": 37}, crop_size=32),
        DeiTImageProcessor(size=40, crop_size=32),
        ConvNextImageProcessor(size=32),
        TimmWrapperImageProcessor({"input_size": (3, 32, 32), "crop_pct": 0.9, "interpolation": "bicubic"}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_onnx_card_gives_the_processors_pixels(tmp_path, processor, whole_image):
    processor, image = reframed(processor, None, whole_image), Image.open(noise(tmp_path / "a.png", 61, 47))
    view = json.loads(json.dumps(plain_view(processor)))
    errors = (to_pixels(image, view)[0] - process(processor, image).numpy()) * np.array(view["std"])[:, None, None]
    assert abs(255 * errors).max() < 3.1


def test_a_processor_that_does_more_is_not_imitated():
    assert plain_view(MobileViTImageProcessor()) is None  # It swaps red and blue.


@pytest.mark.scale
def test_the_onnx_card_answers_as_predict_without_torch(petl, bases, colours, tmp_path):
    petl(
        "--load", bases / "dinov2", "--data-path", colours, "--epochs", 2, "--reject", "--save", run := tmp_path / "run"
    )
    petl("export", "--load", run, "--export-format", "onnx")
    code = (run / "onnx/README.md").read_text().split("```python")[-1].partition("```")[0]
    files = [*odd_files(tmp_path / "odd"), *sorted(colours.glob("test/*/0.png"))]
    program = "import sys\nsys.modules.update(torch=None, transformers=None, tunebook=None)\n"
    program += "\n".join(code.replace("a.png", str(file)) for file in files)
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=run / "onnx", capture_output=True, text=True, check=True
    )
    expected = [each["prediction"] for each in tunebook.load(run).predict(files)]
    assert printed.stdout.splitlines() == expected and NONE in expected and len({*expected}) > 2


def test_ranks_choose_the_same_split_and_head(petl, bases, colours, tmp_path):
    for file in sorted(colours.glob("train/*/*")):
        (tmp_path / "set" / file.parent.name).mkdir(parents=True, exist_ok=True)
        for suffix in (".png", ".jpg"):
            Image.open(file).save(tmp_path / "set" / file.parent.name / (file.stem + suffix))
    flags = ["--load", bases / "vit", "--data-path", tmp_path / "set", "--train-iters", 2, "--validate"]
    petl(flags, "--save", tmp_path / "one")
    petl.on_ranks(2, [flags, "--save", tmp_path / "two"])
    assert_same_training(tmp_path / "one", tmp_path / "two")
    stems = [row["id"][:-4] for row in read_lines(tmp_path / "two/predictions.jsonl")]
    assert {*map(stems.count, stems)} == {2}
