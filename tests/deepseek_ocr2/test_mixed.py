"""Text alone beside pages, and several sources."""

import jiwer
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.helpers import assert_same_training, predictions, read_json, read_lines, steps, write_lines


@pytest.fixture(scope="module")
def runs(ocr, job, pages, tmp_path_factory):
    """In twos: text on both ranks, text beside a tiled page, a plain page beside text, and text alone."""
    folder = tmp_path_factory.mktemp("mixed")
    words = [{"prompt": f"Spell {word}", "text": " ".join(word)} for word in ("cat", "horse", "ox", "hen", "bee")]
    tiled, plain = (row | {"image": str(pages.parent / row["image"])} for row in read_lines(pages)[:2])
    flags = ["--data-path", write_lines(folder / "rows.jsonl", [*words[:3], tiled, plain, *words[3:]])]
    flags += ["--eval-data-path", write_lines(folder / "words.jsonl", words[:3])]
    flags += [write_lines(folder / "scans.jsonl", [tiled]), "--eval-batch-size", 1, "--allow-overlap"]
    ocr(job, flags, "--save", folder / "one")
    line = [job, flags, "--save", folder / "two"]
    ocr.on_ranks(2, [*line, "--stop-at-step", 1], line)
    return folder


def test_text_alone_trains_on_two_ranks_as_in_the_stock_model(runs, base):
    model, tokenizer = AutoModelForImageTextToText.from_pretrained(base), AutoProcessor.from_pretrained(base).tokenizer
    losses = []
    for row in read_lines(runs / "rows.jsonl")[:2]:
        text = tokenizer.bos_token + row["prompt"] + row["text"] + tokenizer.eos_token
        ids, count = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"], len(row["text"]) + 1
        logits = model(input_ids=ids).logits[0, -count - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[0, -count:], reduction="none"))
    assert steps(runs / "two")[0] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
    assert_same_training(runs / "one", runs / "two")
    assert predictions(runs / "one") == predictions(runs / "two")


def test_each_source_is_scored_under_its_name(runs):
    scores, rows = read_json(runs / "two/eval.json"), read_lines(runs / "two/predictions.jsonl")
    assert [row["source"] for row in rows] == ["words"] * 3 + ["scans"]
    for prefix, own in (("", rows), ("words/", rows[:3]), ("scans/", rows[3:])):
        expected = jiwer.cer([row["reference"] for row in own], [row["prediction"] for row in own])
        assert (scores[f"{prefix}cer"], scores[f"{prefix}samples"]) == (pytest.approx(100 * expected), len(own))
    assert scores["words/loss"] != scores["loss"] != scores["scans/loss"]
