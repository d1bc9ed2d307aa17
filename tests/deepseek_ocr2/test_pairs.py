"""What the OCR recipe adds to the `pairs` verb."""

import json
import math

import pytest
from PIL import Image

from tests.helpers import noise, predictions, read_json, read_lines, steps, write_lines
from tunebook.documents import Normalisation, loops
from tunebook.recipes.deepseek_ocr2.verbs.pairs import as_pair, badness
from tunebook.vlm import Output, Page


def test_the_models_own_readings_are_rejected_and_dpo_trains_on_them(ocr, job, base, pages, tmp_path):
    flags = ["--load", base, "--data-path", pages, "--max-new-tokens", 5]
    ocr.may_cut_off("predict", flags, "--no-retry-loops", "--save", tmp_path / "read")
    assert "5 of 5 row(s) gave a pair" in ocr("pairs", flags, "--draws", 0, "--save", tmp_path / "pairs")
    rows = read_lines(tmp_path / "pairs/pairs.jsonl")
    assert [row["rejected"] for row in rows] == predictions(tmp_path / "read")
    assert [row["text"] for row in rows] == [row["text"] for row in read_lines(pages)]
    printed = ocr(
        job,
        "--data-path",
        tmp_path / "pairs/pairs.jsonl",
        "--objective",
        "dpo",
        "--sft-weight",
        0,
        "--save",
        tmp_path / "run",
    )
    assert "not used" not in printed and steps(tmp_path / "run")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_pages_of_documents_and_lines_of_pictures_keep_their_pixels(ocr, base, tmp_path):
    first, second = (Image.open(noise(tmp_path / f"{n}.png", 200, 100, n)) for n in range(2))
    first.save(tmp_path / "a.tiff", save_all=True, append_images=[second])
    page = write_lines(tmp_path / "page.jsonl", [{"image": "a.tiff", "page": 2, "text": "two"}])
    line = {"transcription": "line", "points": [[10, 10], [150, 10], [150, 40], [10, 40]]}
    (lines := tmp_path / "Label.txt").write_text(f"0.png\t{json.dumps([line])}\n")
    for data, flags in ((page, []), (lines, ["--layout-as", "lines"])):
        out, flags = tmp_path / f"from {data.stem}", ["--load", base, "--max-new-tokens", 4, *flags]
        ocr("pairs", flags, "--data-path", data, "--draws", 1, "--save", out)
        for name, path in {"before": data, "after": out / "pairs.jsonl"}.items():
            ocr("eval", flags, "--eval-data-path", path, "--save", out / name)
        assert read_json(out / "after/eval.json")["loss"] == read_json(out / "before/eval.json")["loss"]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (Output("Total  5.00", True), 0),
        (Output("Total 6.00", True), 0.1),
        (Output("Total ", False), 0),
        (Output("Total 5." + "0" * 92, False), 1.9),
    ],
)
def test_the_measure(output, expected):
    normalise = Normalisation("NFC", False, True)
    assert badness(Page([], "", "Total 5.00"), output, normalise=normalise) == pytest.approx(expected)


@pytest.mark.parametrize("reference", ["Total", "Total " + "ab " * 30 + "end"])
def test_a_loop_is_cut_where_it_has_become_one(reference):
    row = as_pair(Page([], "", reference), Output("Total " + "ab " * 500, False), str, dpi=144)
    assert row["rejected_is_cut"] and loops(row["rejected"], reference) and not loops(row["rejected"][:-1], reference)
