import html
import itertools
import re
import shlex

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, DeepseekOcr2Model

from tests.helpers import (
    assert_same_training,
    changed_tensors,
    predictions,
    read_json,
    read_lines,
    steps,
    tensors,
    write_lines,
)

GROUPS = {
    "--freeze-tokenizer": ("sam_encoder",),
    "--freeze-vis-encoder": ("vision_encoder", "query_768", "multi_modal_projector", "view_separator"),
    "--freeze-decoder": ("language_model.embed_tokens", "language_model.layers"),
    "--freeze-head": ("language_model.norm", "lm_head"),
}
TOKENIZER, ENCODER, DECODER, HEAD = GROUPS
# Each group trains and is frozen, and the backward pass ends at each depth.
FREEZINGS = [[], [TOKENIZER], [TOKENIZER, ENCODER, HEAD], [ENCODER, DECODER, HEAD], [TOKENIZER, ENCODER, DECODER]]
OTHER_FREEZINGS = [
    [*flags] for n in range(4) for flags in itertools.combinations(GROUPS, n) if [*flags] not in FREEZINGS
]
VARIANTS = [*FREEZINGS, ["--lora-rank", "2", "--recompute"], ["--recompute"]]
MESHES = [["--ep-size", "2"], ["--shard-size", "1", "--cpu-offload"], ["--prefetch", "2", "--no-reshard-after-forward"]]


def name_of(flags):
    return "run" + "".join(flags)


def train_each(ocr, job, pages, folder, variants, meshes=()):
    """Each variant in one process, and on two ranks with a stop and a resume in between."""
    on_two = []
    for flags in variants:
        evaluation = [] if flags else ["--eval-data-path", pages, "--eval-batch-size", 2]
        ocr(job, flags, evaluation, "--save", folder / "one" / name_of(flags))
        line = [job, flags, evaluation, "--save", folder / "two" / name_of(flags)]
        on_two += [[*line, "--stop-at-step", 2], line]
    ocr.on_ranks(2, *on_two, *([job, flags, "--save", folder / "two" / name_of(flags)] for flags in meshes))
    return folder


@pytest.fixture(scope="module")
def runs(ocr, job, pages, tmp_path_factory):
    return train_each(ocr, job, pages, tmp_path_factory.mktemp("runs"), VARIANTS, MESHES)


@pytest.mark.parametrize("flags", VARIANTS, ids=name_of)
def test_two_resumed_ranks_match_one_process(runs, flags):
    assert_same_training(runs / "one" / name_of(flags), runs / "two" / name_of(flags))


@pytest.mark.parametrize("flags", MESHES, ids=name_of)
def test_other_meshes_match_one_process(runs, flags):
    assert_same_training(runs / "one/run", runs / "two" / name_of(flags))


@pytest.mark.parametrize("flags", FREEZINGS, ids=name_of)
def test_exactly_the_unfrozen_groups_move(runs, base, flags):
    parts = [part for flag, parts in GROUPS.items() if flag not in flags for part in parts]
    expected = {name for name in tensors(base) if any(part in name for part in parts)}
    assert changed_tensors(base, runs / "two" / name_of(flags) / "export") == expected


@pytest.mark.scale
def test_every_other_freezing(ocr, job, pages, base, tmp_path):
    train_each(ocr, job, pages, tmp_path, OTHER_FREEZINGS)
    for flags in OTHER_FREEZINGS:
        test_two_resumed_ranks_match_one_process(tmp_path, flags)
        test_exactly_the_unfrozen_groups_move(tmp_path, base, flags)


def test_cached_views_train_and_read_as_computed_ones(ocr, job, pages, tmp_path, monkeypatch):
    flags = [*job, "--freeze-tokenizer", "--freeze-vis-encoder", "--eval-data-path", pages]
    ocr(flags, "--save", tmp_path / "plain")
    ocr.on_ranks(2, [flags, "--cache-vision", "--save", tmp_path / "fills"])
    encode = DeepseekOcr2Model.get_image_features

    def in_the_self_check_only(base, *media, **options):
        assert base.view_separator.requires_grad
        return encode(base, *media, **options)

    monkeypatch.setattr(DeepseekOcr2Model, "get_image_features", in_the_self_check_only)
    ocr(flags, "--cache-vision", "--save", tmp_path / "reads")
    for name in ("fills", "reads"):
        assert_same_training(tmp_path / name, tmp_path / "plain", tolerance=1e-5)
        assert predictions(tmp_path / name) == predictions(tmp_path / "plain")


def test_the_groups_cover_everything(ocr, job, tmp_path):
    assert "nothing to train" in ocr.refuses(job, [*GROUPS], "--save", tmp_path)


def test_an_unreached_table_is_named_at_the_end(runs):
    assert "unchanged: model.vision_tower.query_1024_resolution.weight" in (runs / "two/run/train.log").read_text()


def stock_inputs(processor, row, folder, answer=""):
    text = processor.tokenizer.bos_token + "<image>\nFree OCR." + answer
    return processor(images=Image.open(folder / row["image"]), text=text, return_tensors="pt")


def test_the_first_loss_and_gradient_are_the_stock_models(runs, base, pages):
    model, processor = AutoModelForImageTextToText.from_pretrained(base), AutoProcessor.from_pretrained(base)
    total, count = 0, 0
    for row, tiled in zip(read_lines(pages), (True, False), strict=False):
        batch = stock_inputs(processor, row, pages.parent, row["text"] + processor.tokenizer.eos_token)
        assert ("pixel_values_local" in batch) == tiled
        labels = batch["input_ids"].clone()
        labels[:, : stock_inputs(processor, row, pages.parent)["input_ids"].shape[1]] = -100
        total, count = total + model(**batch, labels=labels).loss * (labels >= 0).sum(), count + (labels >= 0).sum()
    (total / count).backward()
    assert steps(runs / "two/run")[0] == pytest.approx((total / count).item(), abs=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert steps(runs / "two/run", "grad_norm")[0] == pytest.approx(norm, rel=1e-4)


def test_generation_on_any_ranks_equals_the_stock_models(runs, pages):
    export = runs / "two/run/export"
    model, processor = AutoModelForImageTextToText.from_pretrained(export), AutoProcessor.from_pretrained(export)
    expected = []
    for row in read_lines(pages):
        batch = stock_inputs(processor, row, pages.parent)
        written = model.generate(**batch, max_new_tokens=5)[0, batch["input_ids"].shape[1] :]
        expected.append(processor.decode(written).removesuffix(processor.tokenizer.eos_token))
    assert predictions(runs / "one/run") == predictions(runs / "two/run") == expected
    assert read_json(runs / "two/run/eval.json")["samples"] == 5


def test_markup_survives_and_the_ban_stops_repeats_except_of_cells(ocr, job, pages, tmp_path):
    text = "<|ref|>a<|/ref|>" + "<td>" * 3 + "b" * 5
    data = write_lines(tmp_path / "one.jsonl", [{"image": str(pages.parent / "3.png"), "text": text}])
    flags = ["--data-path", data, "--eval-data-path", data, "--max-new-tokens", 12, "--lr", 5e-3]
    ocr(job, flags, "--train-iters", 80, "--freeze-tokenizer", "--save", tmp_path / "run")
    assert predictions(tmp_path / "run")[0].startswith("<|ref|>a<|/ref|><td><td><td>bbb")
    ocr.may_cut_off(
        "predict",
        "--load",
        tmp_path / "run",
        "--images",
        pages.parent / "3.png",
        "--no-repeat-ngram-size",
        2,
        "--save",
        tmp_path,
    )
    assert "<td><td><td>bb" in predictions(tmp_path)[0] and "bbb" not in predictions(tmp_path)[0]


def test_a_command_line_for_mindspeed_mm(ocr, published, pages, tmp_path):

    turns = [
        {"role": "<|User|>", "content": "Free OCR.", "images": ["1.png"]},
        {"role": "<|Assistant|>", "content": "hi"},
    ]
    data = write_lines(tmp_path / "output.jsonl", [{"id": n, "conversations": turns} for n in range(4)])
    ocr(
        shlex.split("--num-workers 1 --seed 1234 --no-shuffle --seq-length 2048 --micro-batch-size 1"),
        shlex.split("--global-batch-size 2 --train-iters 2 --lr 1e-6 --clip-grad 0 --warmup-ratio 0"),
        shlex.split("--weight-decay 1e-2 --trust-remote-code --profiling --log_tps"),
        ["--freeze-tokenizer", "--freeze-vis-encoder", "--freeze-decoder"],
        ["--data-path", data, "--data-dir", pages.parent, "--processor-path", published[0], "--load", published[0]],
        ["--save", tmp_path / "run"],
    )
    assert changed_tensors(published[0], tmp_path / "run/export") == {"lm_head.weight", "model.norm.weight"}


@pytest.mark.parametrize("kind", ["lines", "pages"])
def test_tiny_on_real_receipts(ocr, real_data, tmp_path, kind):
    folder = real_data / "ocr/sroie"
    flags = ["--data-path", folder / f"{kind}_train.jsonl", "--eval-data-path", folder / f"{kind}_test.jsonl"]
    ocr(
        "--load",
        "tiny",
        flags,
        "--train-iters",
        3,
        "--lr",
        3e-3,
        "--max-new-tokens",
        8,
        "--no-eval-first",
        "--save",
        tmp_path,
    )
    assert steps(tmp_path)[-1] < steps(tmp_path)[0]
    references = [row["reference"] for row in read_lines(tmp_path / "predictions.jsonl")]
    assert references == [row["text"] for row in read_lines(folder / f"{kind}_test.jsonl")]


def test_the_report_shows_differences_and_escapes_them(runs):
    page = (runs / "two/run/report.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/jpeg;base64,') == 5 and page.count("<polyline") == 10
    text = html.unescape(re.sub("<[^>]*>", "", page))
    assert "<td>page 4</td>éééé" in text and '<span class="right">' in page and "vis_encoder" in text
    assert not re.search(r"https?://|<script", page)


def test_a_file_of_empty_texts_is_refused(ocr, job, pages, tmp_path):
    data = write_lines(tmp_path / "blank.jsonl", [row | {"text": ""} for row in read_lines(pages)])
    assert "is empty" in ocr.refuses(job, "--data-path", data, "--data-dir", pages.parent, "--save", tmp_path / "run")


def test_amds_products_and_attention_change_nothing(ocr, job, pages, tmp_path, monkeypatch):
    """Here they take every layer of the tiny model, in training and in generation."""
    flags = [*job, "--train-iters", 2, "--eval-data-path", pages]
    monkeypatch.setattr("tunebook.hardware.products.prefers_onednn", lambda: False)
    ocr(flags, "--save", tmp_path / "plain")
    monkeypatch.setattr("tunebook.hardware.products.prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr("tunebook.hardware.attention._has_slow_kernel", torch.backends.mkldnn.is_available)
    monkeypatch.setattr("tunebook.hardware.products.FEWEST_WEIGHTS", 1)
    monkeypatch.setattr("tunebook.hardware.attention.FEWEST_KEYS", 200)
    ocr(flags, "--save", tmp_path / "amd")
    assert_same_training(tmp_path / "amd", tmp_path / "plain", tolerance=1e-5)
    assert predictions(tmp_path / "amd") == predictions(tmp_path / "plain")
