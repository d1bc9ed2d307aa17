import os

import pytest
from PIL import Image

from tests.helpers import read_json, read_lines, write_lines
from tunebook.evaluation.diff import diff

pytestmark = pytest.mark.scale


@pytest.fixture(scope="module")
def demo(ocr, tmp_path_factory):
    run = tmp_path_factory.mktemp("demo")
    ocr("--num-workers", 1, "--save", run)
    return run


def test_demo_reads_strings_that_it_never_saw(demo):
    training, held_out = (
        {row["text"] for row in read_lines(demo / f"demo-data/{name}.jsonl")} for name in ("train", "test")
    )
    assert len(held_out) >= 200 and not training & held_out and {*map(len, held_out)} == {3, 4, 5, 6}
    scores = read_json(demo / "eval.json")
    assert scores["cer"] <= 5 and scores["loop_rate"] == 0 and scores["samples"] == len(held_out)
    assert read_lines(demo / "metrics.jsonl")[0]["eval/cer"] > 90


def test_it_depends_on_the_image(ocr, demo, tmp_path):
    rows = read_lines(demo / "demo-data/test.jsonl")[:50]
    swapped = write_lines(
        tmp_path / "swapped.jsonl", [row | {"image": rows[n - 1]["image"]} for n, row in enumerate(rows)]
    )
    ocr("eval", "--load", demo, "--eval-data-path", swapped, "--data-dir", demo / "demo-data", "--save", tmp_path)
    assert read_json(tmp_path / "eval.json")["cer"] > 70


def test_documents_become_markdown_and_the_gain_is_clear(ocr, demo, tmp_path):
    ocr("predict", "--load", demo, "--images", demo / "demo-data/inbox", "--save", tmp_path / "out")
    assert {path.name: path.read_text() for path in (tmp_path / "out").glob("*.md")} == {
        "report.md": "4711\n\n90210\n\n123456\n",
        "fax.md": "8080\n\n31415\n",
        "photo.md": "27182\n",
    }
    diff([demo], tmp_path)
    assert read_json(tmp_path / "diff.json")["scores"]["cer"]["interval"][1] < 0


def test_ten_thousand_pages_take_no_more_memory_than_five_hundred(ocr, base, tmp_path):
    peaks = []
    for count in (500, 10_000):
        pdf = tmp_path / f"{count}.pdf"
        Image.new("1", (200, 200)).save(
            pdf, save_all=True, append_images=[Image.new("1", (200, 200))] * (count - 1), resolution=144
        )
        job = ocr.start("predict", "--load", base, "--images", pdf, "--max-new-tokens", 2, "--save", tmp_path / "out")
        printed, (_, status, usage) = job.stdout.read(), os.wait4(job.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 2 and f"error: {count} page(s) were cut off" in printed, printed
        assert len(read_lines(tmp_path / "out/predictions.jsonl")) == count, printed
        peaks.append(usage.ru_maxrss / 1024)
    print("peak MiB:", peaks)
    assert peaks[1] < 1.05 * peaks[0]
