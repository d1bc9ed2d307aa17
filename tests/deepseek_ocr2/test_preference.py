"""DPO against two stock models, and the rows that hold pairs."""

import math

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.adapters import stock_model
from tests.helpers import assert_same_training, read_lines, steps, write_lines
from tests.objectives import assert_step, figures_of, first_gradients

DPO = ["--objective", "dpo", "--beta", 0.3, "--sft-weight", 0.2]
PROMPT = "<image>\nFree OCR."


@pytest.fixture(scope="module")
def pairs(pages):
    """In the first step, the tiled page's rejected text was cut."""
    rows = [row | {"rejected": "page " * (n + 2), "rejected_is_cut": n == 0} for n, row in enumerate(read_lines(pages))]
    return write_lines(pages.with_name("pairs.jsonl"), rows)


@pytest.fixture(scope="module")
def paired(job, pairs):
    return [*job, "--data-path", pairs, "--lr", 2e-4]


def stock_scores(model, base, pairs):
    processor = AutoProcessor.from_pretrained(base)
    start, stop = processor.tokenizer.bos_token, processor.tokenizer.eos_token

    def scores(image, answer):
        batch, prompt = (processor(image, start + PROMPT + text, return_tensors="pt") for text in (answer, ""))
        first = prompt["input_ids"].shape[1]
        return model(**batch).logits[0, first - 1 : -1].log_softmax(1).gather(1, batch["input_ids"][:, first:].T)[:, 0]

    return [
        [
            scores(Image.open(pairs.parent / row["image"]), answer)
            for answer in (row["text"] + stop, row["rejected"] + stop * (not row["rejected_is_cut"]))
        ]
        for row in read_lines(pairs)[:2]
    ]


@pytest.mark.parametrize("objective", ["dpo", "simpo"])
def test_every_gradient_of_a_later_step_is_that_of_two_stock_models(
    ocr, paired, base, pairs, tmp_path, objective, cpu_or_accelerator
):
    flags = [*paired, *DPO, "--objective", objective, "--save", tmp_path / "run"]
    ocr(flags, "--stop-at-step", 3)
    ocr("export", "--load", tmp_path / "run", "--save", tmp_path / "policy")
    with first_gradients() as gradients:
        ocr(flags, cpu_or_accelerator)

    policy = stock_model(tmp_path / "policy")
    with torch.no_grad():
        before = stock_scores(stock_model(base), base, pairs) if objective == "dpo" else None
    gamma = 0.5 if objective == "simpo" else 0
    expected = figures_of(stock_scores(policy, base, pairs), before, beta=0.3, sft_weight=0.2, gamma=gamma)
    assert abs(expected["margin"]) > 0.05
    assert_step(tmp_path / "run", 4, expected, policy, gradients)


def test_two_resumed_ranks_train_as_one_process_does(ocr, paired, tmp_path):
    variants = {
        "full": [*DPO, "--router-aux-loss", 0.1],
        "qlora": ["--objective", "dpo", "--sft-weight", 0, "--config", "qlora"],
    }
    lines = []
    for name, flags in variants.items():
        flags += ["--dtype", "fp32"]
        ocr(paired, flags, "--save", tmp_path / name)
        line = [paired, flags, "--ep-size", 2, "--save", tmp_path / f"{name} on two"]
        lines += [[*line, "--stop-at-step", 2], line]
    ocr.on_ranks(2, *lines)
    for name in variants:
        assert_same_training(tmp_path / f"{name} on two", tmp_path / name)
    assert steps(tmp_path / "qlora")[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"image": "1.png", "text": "good", "rejected": "bad"}'),
        ("a.jsonl", '{"image": "1.png", "chosen": "good", "rejected": "bad"}'),
        ("a.jsonl", '{"images": ["1.png"], "prompt": "Free OCR.", "chosen": "good", "rejected": "bad"}'),
        ("a.jsonl", '{"images": ["1.png"], "query": "<image>", "response": "good", "rejected_response": "bad"}'),
        ("a.csv", "image,text,rejected\n1.png,good,bad"),
    ],
)
def test_check_shows_both_texts_of_each_form(ocr, base, pages, name, content):
    (path := pages.with_name(name)).write_text(content)
    printed = ocr("check", "--load", base, "--data-path", path, "--objective", "dpo")
    assert printed.index("⟦good<") < printed.index("rejected:") < printed.index("⟦bad<")
    assert "not used" not in printed
    assert "needs --objective dpo" in ocr.refuses("check", "--load", base, "--data-path", path)


def test_a_column_that_says_whether_a_scan_was_rejected_is_only_listed(ocr, base, pages):
    (path := pages.with_name("scans.csv")).write_text("image,text,rejected\n1.png,good,FALSE\n2.png,fine,true")
    assert "not used, in so many rows: rejected (2)" in ocr("check", "--load", base, "--data-path", path)


def test_what_dpo_cannot_do_is_refused(ocr, job, paired, tmp_path):
    assert "it has no rejected text" in ocr.refuses(job, DPO, "--save", tmp_path)
    assert "--augment changes the images" in ocr.refuses(paired, DPO, "--augment", "--save", tmp_path)
