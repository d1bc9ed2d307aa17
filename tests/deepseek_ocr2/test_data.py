import unicodedata

import jiwer
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor
from transformers import DeepseekOcr2ImageProcessor, DeepseekOcr2Processor

from tests.helpers import noise, read_lines, write_lines
from tunebook.core.errors import InputError
from tunebook.documents import Normalisation, compare_page, loops, page_scores
from tunebook.recipes.deepseek_ocr2.config import Config
from tunebook.recipes.deepseek_ocr2.data import open_splits
from tunebook.recipes.deepseek_ocr2.model.published import build_processor
from tunebook.recipes.deepseek_ocr2.model.tiny import tiny_processor

TEXT = 'Total: 5,00 "€"\nsecond line'


def load(path, processor=None, **settings):
    dataset, *_ = open_splits(Config(data_path=path, **settings), processor or tiny_processor())
    return dataset, dataset.load(0, 0)


@pytest.mark.parametrize(("size", "tiles"), [((768, 500), 0), ((769, 401), 2), ((900, 1350), 6), ((1000, 1000), 4)])
def test_real_view_sizes(tmp_path, size, tiles):
    upright = Image.open(noise(tmp_path / "upright.png", *size))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    tokenizer = tiny_processor().tokenizer
    data = write_lines(tmp_path / "rows.jsonl", [{"image": "turned.png", "text": "a"}])
    dataset, sample = load(data, build_processor(tokenizer, 1024))

    stock = DeepseekOcr2Processor(DeepseekOcr2ImageProcessor(), tokenizer)
    expected = stock(
        images=upright, text=f"{tokenizer.bos_token}<image>\nFree OCR.a{tokenizer.eos_token}", return_tensors="pt"
    )
    assert (sample.input_ids == stock.image_token_id).sum() == 257 + 144 * tiles == dataset.cost(0)
    assert torch.equal(sample.input_ids, expected["input_ids"][0]) and sample.count == 2
    assert sample.media.keys() == expected.keys() - {"input_ids", "attention_mask"}
    assert all(torch.equal(value, expected[name]) for name, value in sample.media.items())


@pytest.mark.parametrize("short", [*range(100, 108), 256])
@pytest.mark.parametrize("is_wide", [True, False])
def test_the_global_view_is_padded_as_deepseek_pads_it(tmp_path, short, is_wide):
    image = Image.new("RGB", (300, short) if is_wide else (short, 300), "white")
    image.save(tmp_path / "a.png")
    view = load(write_lines(tmp_path / "rows.jsonl", [{"image": "a.png", "text": "a"}]))[1].media["pixel_values"][0]
    published = ImageOps.pad(image, view.shape[1:], color=(127, 127, 127))
    assert torch.equal(view > 0.5, pil_to_tensor(published) > 200)


def conversation(key, user, assistant, **fields):
    return {key: [user, {"role": assistant, "content": TEXT}], **fields}


FORMS = {
    "rows.jsonl": {"image": "a.png", "text": TEXT},
    "prompt.jsonl": {"image": "a.png", "text": TEXT, "prompt": "<image>\nFree OCR. "},
    "mindspeed.jsonl": conversation(
        "conversations", {"role": "<|User|>", "content": "Free OCR.", "images": ["a.png"]}, "<|Assistant|>"
    ),
    "marked.jsonl": conversation(
        "conversations", {"role": "<|User|>", "content": "<image>\nFree OCR.", "images": ["a.png"]}, "<|Assistant|>"
    ),
    "messages.jsonl": conversation(
        "messages", {"role": "user", "content": "<image>Free OCR."}, "assistant", images=["a.png"]
    ),
    "bare.jsonl": conversation("messages", {"role": "user", "content": "<image>"}, "assistant", images=["a.png"]),
    "table.csv": 'image,text\na.png,"Total: 5,00 ""€""\nsecond line"\n',
    "table.tsv": 'File Name\tText\na.png\t"Total: 5,00 ""€""\nsecond line"\n',
    "a.txt": TEXT + "\n",
    "a.gt.txt": TEXT,
    "a.md": TEXT.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_sample(tmp_path, name):
    noise(tmp_path / "a.png", 50, 40)
    path, content = tmp_path / name, FORMS[name]
    write_lines(path, [content]) if isinstance(content, dict) else path.write_text(content, encoding="utf-8")
    dataset, sample = load(tmp_path if name.startswith("a.") else path)
    assert dataset.show(sample) == f"<｜begin▁of▁sentence｜><image>x145\nFree OCR.⟦{TEXT}<｜end▁of▁sentence｜>⟧"


def test_markup_is_tokens_and_control_tokens_are_text(tmp_path):
    noise(tmp_path / "a.png", 50, 40)
    data = write_lines(tmp_path / "rows.jsonl", [{"image": "a.png", "text": "<td><image></td>"}])
    dataset, sample = load(data, prompt="markdown")
    assert "\n<|grounding|>Convert the document to markdown.⟦" in dataset.show(sample)
    assert sample.count == 1 + len("<image>") + 1 + 1


def test_cutting_is_noted_and_never_reaches_the_image(tmp_path):
    noise(tmp_path / "a.png", 50, 40)
    data = write_lines(tmp_path / "rows.jsonl", [{"image": "a.png", "text": "x" * 50}])
    _, sample = load(data, seq_length=160, cut_long_samples=True)
    assert (sample.tokens, sample.count, sample.cut_tokens) == (160, 4, 47) and sample.notes
    with pytest.raises(InputError, match=r"line 1: its image and prompt take 156 tokens"):
        load(data, seq_length=156, cut_long_samples=True)
    with pytest.raises(InputError, match=r"line 1: it needs 207 tokens, and --seq-length is 206"):
        load(data, seq_length=206)
    assert load(data, seq_length=207)[1].tokens == 207


def test_a_folder_names_its_gaps(ocr, base, tmp_path):
    folder = tmp_path / "scans"
    for name in ("a", "b"):
        noise(folder / f"{name}.JPG", 40, 40)
    for name in ("a.txt", "orphan.txt", ".DS_Store", "._a.JPG"):
        (folder / name).write_text("text")
    printed = ocr.refuses("check", "--load", base, "--data-path", folder)
    assert "1 bad row(s)" in printed and "b.JPG needs one text file" in printed and "orphan.txt" in printed
    ocr.may_cut_off("predict", "--load", base, "--images", folder, "--max-new-tokens", 2, "--save", tmp_path)
    assert [row["id"] for row in read_lines(tmp_path / "predictions.jsonl")] == [
        str(folder / "a.JPG"),
        str(folder / "b.JPG"),
    ]


@pytest.mark.parametrize(
    ("prediction", "reference", "options", "cer"),
    [
        ("今天天汽很好", "今天天气很好。", {}, 200 / 7),
        ("مرحبا بالعلم", "مرحبا بالعالم", {}, 100 / 13),
        (unicodedata.normalize("NFD", "café"), "café", {}, 0),
        (unicodedata.normalize("NFD", "café"), "café", {"unicode_form": "none"}, 50),
        ("", "", {}, 0),
        ("abc", "", {}, 300),
        ("", "abcd", {}, 100),
        ("Straße", "STRASSE", {"fold_case": True}, 0),
        ("a \n b", "a b", {}, 200 / 3),
        ("a \n b", "a b", {"fold_whitespace": True}, 0),
    ],
)
def test_cer(prediction, reference, options, cer):
    assert compare_page(prediction, reference, Normalisation(**options))["cer"] == pytest.approx(cer)


sentences = st.lists(st.sampled_from(["a", "ab", "天气", "مرحبا", "é"]), min_size=1, max_size=6).map(" ".join)


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=5))
def test_corpus_rates_equal_jiwers(pairs):
    rows = [compare_page(*pair, Normalisation()) | {"loops": False, "reached_cap": False} for pair in pairs]
    guesses, references = map(list, zip(*pairs, strict=True))
    assert page_scores(rows)["cer"] == pytest.approx(100 * jiwer.cer(references, guesses))
    assert page_scores(rows)["wer"] == pytest.approx(100 * jiwer.wer(references, guesses))


def test_an_empty_reference_adds_its_errors_to_the_corpus():
    rows = [
        compare_page(*pair, Normalisation()) | {"loops": False, "reached_cap": pair[1] == ""}
        for pair in [("xy", ""), ("abcd", "abcd")]
    ]
    scores = page_scores(rows)
    assert (scores["cer"], scores["exact_match"], scores["loop_rate"], scores["median_cer"]) == (50, 50, 50, 100)


def test_loops():
    assert loops("Total: " + "RM 7.90\n" * 9 + "end")
    assert not loops("RM 7.90\n" * 4) and not loops("") and not loops("1000000")
    assert loops("-" * 70) and not loops("a\n" + "-" * 70, reference="-" * 72)
