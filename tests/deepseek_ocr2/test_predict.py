"""From an inbox of documents to Markdown files."""

import contextlib
import os
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import DeepseekOcr2ForConditionalGeneration

import tunebook
from tests.documents import write_encrypted_pdf, write_heic, write_pages
from tests.helpers import noise, predictions, read_json, read_lines, steps, write_lines
from tunebook.documents.markdown_files import CUT_MARK
from tunebook.documents.scores.pages import Normalisation, compare_page, page_scores
from tunebook.recipes.deepseek_ocr2.inputs.augment import add_scan_faults
from tunebook.recipes.deepseek_ocr2.inputs.pages import FORMAT
from tunebook.recipes.deepseek_ocr2.model.tiny import tiny_processor
from tunebook.training import Journal
from tunebook.vlm.generation import engine
from tunebook.vlm.generation.rows import Generated, Row

NAMES = ["a.pdf#page=1", "a.pdf#page=2", "a.pdf#page=3", "a.png", "photo.heic", "fax.tif#page=1", "fax.tif#page=2"]


@pytest.fixture(scope="module")
def sheets():
    return [Image.new("RGB", (90, 70), (40 * n, 255 - 35 * n, 250 * (n % 2))) for n in range(7)]


@pytest.fixture
def inbox(sheets, tmp_path):
    write_pages(tmp_path / "inbox/a.pdf", sheets[:3])
    sheets[3].save(tmp_path / "inbox/a.png")
    write_heic(tmp_path / "inbox/photo.heic", sheets[4])
    write_pages(tmp_path / "inbox/sub/fax.tif", sheets[5:])
    return tmp_path / "inbox"


@pytest.fixture
def read(base, inbox, tmp_path):
    return ["predict", "--load", base, "--images", inbox, "--max-new-tokens", 4, "--save", tmp_path / "out"]


@contextlib.contextmanager
def counting_pages(fail_after=None):
    """Yields the list of the pages that are generated for."""
    seen, finish = [], Row.output

    def counted(row):
        if len(seen) == fail_after:
            raise KeyboardInterrupt
        seen.append(row.sample.index)
        return finish(row)

    with mock.patch.object(Row, "output", counted):
        yield seen


def markdown(folder):
    return {str(path.relative_to(folder)): path.read_bytes().decode() for path in folder.rglob("*.md")}


def test_documents_read_as_their_pages_do_one_by_one(ocr, base, read, inbox, sheets, tmp_path):
    ocr.may_cut_off(read)
    rows, model = (
        read_lines(tmp_path / "out/predictions.jsonl"),
        tunebook.load(base, max_new_tokens=4, prompt=None, device="cpu"),
    )
    assert [row["id"].rpartition("/")[2] for row in rows] == NAMES
    assert [row["page"] for row in rows] == [1, 2, 3, 1, 1, 1, 2] and rows[1]["file"] == str(inbox / "a.pdf")
    alone = model.predict(sheets)
    assert len({round(each["confidence"], 6) for each in alone}) == 7
    for number in (0, 1, 2, 3, 5, 6):
        assert rows[number]["confidence"] == pytest.approx(alone[number]["confidence"], rel=1e-4)
    texts = [row["text"].strip() + CUT_MARK * row["reached_cap"] for row in rows]
    assert markdown(tmp_path / "out") == {
        "a.pdf.md": "\n\n".join(texts[:3]) + "\n",
        "a.png.md": texts[3] + "\n",
        "photo.md": texts[4] + "\n",
        "sub/fax.md": "\n\n".join(texts[5:]) + "\n",
    }
    whole = model.predict(str(inbox / "a.pdf"))
    assert whole["prediction"] + "\n" == markdown(tmp_path / "out")["a.pdf.md"].replace(CUT_MARK, "")
    assert whole["reached_cap"]


def test_it_resumes_and_reads_only_what_is_new(ocr, read, inbox, tmp_path):
    out = tmp_path / "out"
    ocr.may_cut_off(read, "--save", tmp_path / "whole")
    with counting_pages(fail_after=4):
        ocr(read, "--eval-batch-size", 2, status=130)
    assert markdown(out).keys() == {"a.pdf.md", "a.png.md"}
    with (out / ".tunebook-journal").open("a") as journal:
        journal.write('["torn')
    with counting_pages() as seen:
        assert "4 of 7" in ocr.may_cut_off(read)
    assert seen == [4, 5, 6] and markdown(out) == markdown(tmp_path / "whole")

    (out / "photo.md").write_text("corrected")
    noise(inbox / "a.png", 50, 50)
    shutil.copy(inbox / "a.pdf", inbox / "copy.pdf")
    with counting_pages() as seen:
        ocr.may_cut_off(read)
    assert seen == [3] and markdown(out)["photo.md"] == "corrected" and len(predictions(out)) == 10
    assert markdown(out)["copy.md"] == markdown(out)["a.pdf.md"]
    assert "photo.md, which tunebook did not write or which has been edited" in ocr.refuses(read, "--dpi", 72)
    (out / "photo.md").unlink()
    with counting_pages() as seen:
        ocr.may_cut_off(read, "--dpi", 72)
    assert len(seen) == 7


def test_what_is_left_out_is_named_and_the_rest_is_written_and_uploaded(ocr, read, inbox, tmp_path):
    write_encrypted_pdf(inbox / "locked.pdf")
    (inbox / "cut.pdf").write_bytes((inbox / "a.pdf").read_bytes()[:300])
    (inbox / "letter.docx").write_bytes(b"PK\x03\x04")
    (inbox / "notes.txt").write_text("no document")
    printed = ocr.refuses(read, "--train-url", tmp_path / "bucket")
    ending = printed.partition("3 input(s) were left out")[2]
    assert "locked.pdf is encrypted" in ending and "cut.pdf is damaged" in ending and "letter.docx" in ending
    assert len(markdown(tmp_path / "out")) == 4 and markdown(tmp_path / "bucket") == markdown(tmp_path / "out")
    ocr.may_cut_off(read, "--on-bad-row", "skip")


def test_odd_inboxes(ocr, read, inbox, tmp_path):
    ocr.may_cut_off(read, "--images", inbox / "a.pdf", "--max-samples", 2)
    assert not markdown(tmp_path / "out") and len(predictions(tmp_path / "out")) == 2
    (inbox / "gone.pdf").symlink_to("nowhere")
    shutil.copy(inbox / "a.pdf", inbox / os.fsdecode(b"M\xfcller.pdf"))
    (inbox / "a.png").rename(inbox / f"{'页' * 83}.png")
    ending = ocr.refuses(read, "--images", inbox, inbox / "a.pdf").partition("2 input(s) were left out")[2]
    assert "gone.pdf cannot be read" in ending and "ller.pdf is not in UTF-8" in ending
    assert len(predictions(tmp_path / "out")) == 7 and f"{'页' * 83}.md" in markdown(tmp_path / "out")


def test_markup_becomes_boxes(ocr, read, inbox, tmp_path):
    said = "<|ref|>title<|/ref|><|det|>[[1, 2, 30, 40]]<|/det|>\n# Total"
    output = Generated(tiny_processor().tokenizer.encode(said, add_special_tokens=False), True)
    with mock.patch.object(Row, "output", lambda _: output):
        ocr(read, "--images", inbox / "a.png")
    [row] = read_lines(tmp_path / "out/predictions.jsonl")
    assert markdown(tmp_path / "out") == {"a.md": "# Total\n"} and row["prediction"] == said
    assert row["boxes"] == [{"label": "title", "box": [1, 2, 30, 40], "text": "# Total"}]


def test_a_row_names_its_page(ocr, job, inbox, sheets, tmp_path):
    places = [("a.pdf", 1), ("sub/fax.tif", 2), ("a.pdf", 3)]
    write_lines(inbox / "pages.jsonl", [{"image": name, "page": n, "text": f"p{n}"} for name, n in places])
    for number in (0, 6, 2):
        sheets[number].save(inbox / f"{number}.png")
    write_lines(inbox / "plain.jsonl", [{"image": f"{n}.png", "text": f"p{n % 5 + 1}"} for n in (0, 6, 2)])
    for name in ("pages", "plain"):
        assert "not used" not in ocr(
            job, "--train-iters", 2, "--data-path", inbox / f"{name}.jsonl", "--save", tmp_path / name
        )
    assert steps(tmp_path / "pages") == steps(tmp_path / "plain")
    write_lines(inbox / "wrong.jsonl", [{"image": "a.pdf", "page": 4, "text": ""}, {"image": "a.pdf", "text": "x"}])
    printed = ocr.refuses("check", "--load", "tiny", "--data-path", inbox / "wrong.jsonl")
    assert re.search("line 1: .* has no page 4", printed) and re.search("line 2: .* has 3 pages", printed)


@pytest.fixture(scope="module")
def looper(base, tmp_path_factory):
    """After "." it writes "b" and stops. After anything else it writes "a" for as long as it may."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("looper") / "model")
    model, tokenizer = DeepseekOcr2ForConditionalGeneration.from_pretrained(base), tiny_processor().tokenizer
    dot, a, b = tokenizer.encode(".ab", add_special_tokens=False)
    decoder, (x, y, z) = model.model.language_model, torch.eye(64)[:3]
    with torch.no_grad():
        for weight in (*decoder.layers.parameters(), model.lm_head.weight):
            weight.zero_()
        decoder.norm.weight.fill_(1)
        decoder.embed_tokens.weight[:] = x
        decoder.embed_tokens.weight[[dot, b]] = torch.stack([y, z])
        model.lm_head.weight[[a, b, tokenizer.eos_token_id]] = torch.stack([x, y, 0.9 * x + z])
    model.save_pretrained(folder, save_original_format=False)
    return folder


def test_a_loop_is_stopped_early_and_read_again(ocr, looper, tmp_path):
    rows = [{"prompt": prompt, "text": "b"} for prompt in ("Say b.", "Loop", "Say it.", "Again.")]
    rows[1] |= {"image": noise(tmp_path / "a.png", 300, 60).name}
    flags = ["eval", "--load", looper, "--eval-data-path", write_lines(tmp_path / "a.jsonl", rows)]
    with (
        mock.patch.object(Row, "take", autospec=True, side_effect=Row.take) as take,
        mock.patch.object(engine, "run_prompts", wraps=engine.run_prompts) as prompts,
    ):
        assert "1 page(s) looped" in ocr(flags, "--max-new-tokens", 320, "--save", tmp_path / "one")
    # The first try ends at a quarter of the cap. Only that page is read again, and its prompt does not run again.
    assert take.call_count == 3 * 2 + 80 + 36 and sum(len(call.args[1]) for call in prompts.call_args_list) == 4
    assert predictions(tmp_path / "one") == ["b", "a" * 35, "b", "b"]
    assert [row["retried"] for row in read_lines(tmp_path / "one/predictions.jsonl")] == [False, True, False, False]

    ocr(flags, "--max-new-tokens", 70, "--no-retry-loops", "--save", tmp_path / "kept")
    ocr(flags, "--max-new-tokens", 20, "--save", tmp_path / "short")
    names = ("loop_rate", "true_loop_rate", "cap_only_rate", "cap_rate")
    rates = [[read_json(tmp_path / run / "eval.json")[name] for name in names] for run in ("one", "kept", "short")]
    assert rates == [[25, 25, 0, 0], [25, 25, 0, 25], [25, 0, 25, 25]]

    ocr(flags, "--max-new-tokens", 320, "--attn-impl", "eager", "--save", tmp_path / "padded")
    assert predictions(tmp_path / "padded") == predictions(tmp_path / "one")

    sharded = ["--max-new-tokens", 70, "--eval-batch-size", 1, "--frozen-weights", "sharded"]
    ocr.on_ranks(
        2,
        [*flags, sharded, "--save", tmp_path / "two"],
        ["predict", "--load", looper, "--data-path", tmp_path / "a.jsonl", sharded, "--save", tmp_path / "streamed"],
    )
    assert predictions(tmp_path / "two") == predictions(tmp_path / "streamed") == predictions(tmp_path / "one")


def test_one_folder_takes_one_job(ocr, read, tmp_path):
    (tmp_path / "out").mkdir()
    with Journal(tmp_path / "out"):
        assert "in use by another job" in ocr.on_ranks(1, read, status=2)


def test_scores_suit_the_references():
    table = "| a | b |\n|---|---|\n| 1 | 2 |"
    pairs = [
        ("<|ref|>table<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>\n" + table, table),
        ("no table", table),
        ('{"total": "5", "tax": "1", "tip": "2"}', '{"total": "5", "tax": "0"}'),
        ("kitten sitting", "kitten"),
    ]
    rows = [
        compare_page(*pair, Normalisation(), FORMAT.without_markup) | {"loops": False, "reached_cap": False}
        for pair in pairs
    ]
    assert rows[0]["edit_distance"] == 0 and rows[3]["edit_distance"] == pytest.approx(100 * 8 / 14)
    assert page_scores(rows)["teds"] == 50 and page_scores(rows)["field_f1"] == pytest.approx(100 * 2 / 5)
    assert page_scores(rows[3:]).keys().isdisjoint({"teds", "field_f1"})


def test_scan_faults_keep_the_page_whole():
    page = Image.new("RGB", (300, 420), "white")
    for left, top in ((0, 0), (288, 0), (0, 408), (288, 408)):
        ImageDraw.Draw(page).rectangle((left, top, left + 11, top + 11), fill="black")
    versions = [np.asarray(add_scan_faults(page, np.random.default_rng(seed))) for seed in range(30)]
    assert len({each.tobytes() for each in versions}) > 25
    for each in versions:
        corners = each[:40, :40], each[:40, -40:], each[-40:, :40], each[-40:, -40:]
        assert each.shape == (420, 300, 3) and all(100 < (corner[..., 0] < 128).sum() < 170 for corner in corners)


def test_augmentation_follows_the_seed_and_resumes(ocr, job, tmp_path):
    job = [*job, "--train-iters", 2]
    ocr(job, "--save", tmp_path / "plain")
    ocr(job, "--augment", "--save", tmp_path / "whole")
    ocr(job, "--augment", "--stop-at-step", 1, "--save", tmp_path / "resumed")
    ocr(job, "--augment", "--save", tmp_path / "resumed")
    assert steps(tmp_path / "resumed") == steps(tmp_path / "whole") != steps(tmp_path / "plain")
    assert "--cache-vision" in ocr.refuses(job, "--augment", "--cache-vision")
