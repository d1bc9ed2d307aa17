"""Rows, folders and PaddleOCR's lists."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import noise, write_lines
from tunebook import InputError, digest
from tunebook.data import Unlabelled, open_evaluation, open_training
from tunebook.recipes.deepseek_ocr2.config import Config
from tunebook.recipes.deepseek_ocr2.inputs.pages import FORMAT


def write(folder, files, encoding="utf-8"):
    """None stands for a picture."""
    for number, (name, text) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise(folder / name, 40, 30, number) if text is None else (folder / name).write_text(text, encoding=encoding)
    return folder


def opened(path, **settings):
    config = Config(data_path=path, **settings)
    return open_training(config, FORMAT.reader(config))


def pairs(records):
    return [(records[n].images[0].name, records[n].text) for n in range(len(records))]


def turns(*contents, roles=("user", "assistant")):
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


LAYOUTS = {
    "html": ({"a.png": None, "a.html": "<td>é</td>\n"}, ""),
    "a version": ({"a.bin.png": None, "a.gt.txt": "<td>é</td>"}, ""),
    "text before html": ({"a.png": None, "a.txt": "<td>é</td>", "a.html": "other", "a.xml": "<annotation/>"}, ""),
    "siblings": ({"scans/x/a.png": None, "typed/x/a.txt": "<td>é</td>", "typed/y/a.txt": "other"}, ""),
    "a sibling outside": ({"images/a.png": None, "gt/a.md": "<td>é</td>", "output/a.txt": "other"}, "images"),
    "a subfolder": ({"a.png": None, "txt/a.TXT": "<td>é</td>"}, ""),
    "a list": ({"x/a.png": None, "list.txt": "x/a.png\t<td>é</td>\n\n", "dict.txt": "a\nb\n"}, ""),
    "PPOCRLabel": ({"x/a.png": None, "x/rec.txt": "x/a.png\t<td>é</td>", "x/fileState.txt": "x/a.png\t1"}, "x"),
    "a table": ({"x/a.png": None, "rows.csv": "image,text\nx/a.png,<td>é</td>", "README.md": "other"}, ""),
}


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_picture_finds_its_text(tmp_path, monkeypatch, name, encoding):
    files, given = LAYOUTS[name]
    monkeypatch.chdir(write(tmp_path / "set", files, encoding or "utf-8") / given)
    records, held_out = opened(Path(), encoding=encoding)
    assert [text for _, text in pairs(records)] == ["<td>é</td>"] and held_out is None


SPLITS = {
    "beside": ("train/a.png", "train/a.txt", "test/a.png", "test/a.txt"),
    "split first": ("train/img/a.png", "train/gt/a.txt", "val/img/a.png", "val/gt/a.txt"),
    "split last": ("img/train/a.png", "typed/train/a.txt", "img/val/a.png", "typed/val/a.txt"),
    "in one name": ("train_images/a.png", "train_gt/a.txt", "test_images/a.png", "test_gt/a.txt"),
    "no train folder": ("blood test/a.png", "blood test/a.txt", "test/a.png", "test/a.txt"),
    "file names": ("train_1.png", "train_1.txt", "test_1.png", "test_1.txt"),
}


@pytest.mark.parametrize("name", SPLITS)
def test_test_pictures_never_train(tmp_path, name):
    write(tmp_path, dict(zip(SPLITS[name], (None, "learned", None, "scored"), strict=True)))
    assert [[text for _, text in pairs(records)] for records in opened(tmp_path)] == [["learned"], ["scored"]]


def test_lists_are_split_by_their_names(tmp_path):
    lists = {"train.txt": "a.png\tA", "val.txt": "b.png\tB", "all.txt": "a.png\tA\nb.png\tB"}
    write(tmp_path, {"a.png": None, "b.png": None, **lists})
    assert [*map(pairs, opened(tmp_path))] == [[("a.png", "A")], [("b.png", "B")]]


@pytest.mark.parametrize("text", [{"train/a.txt": "A"}, {"train/metadata.csv": "file_name,text\na.png,A"}])
def test_a_held_out_folder_without_texts_is_not_scored(tmp_path, text):
    records, held_out = opened(write(tmp_path, {"train/a.png": None, "test/a.png": None, **text}))
    assert pairs(records) == [("a.png", "A")] and held_out is None
    config = Config(eval_data_path=tmp_path / "test")
    with pytest.raises(Unlabelled):
        open_evaluation(config, FORMAT.reader(config))


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({"x/a.png": None, "y/a.png": None, "y/a.txt": "Y"}, "", "a.png needs one text file"),
        ({"x/a.png": None, "gt/a.txt": "A", "output/a.txt": "B"}, "", "gt/a.txt and .*output/a.txt"),
        ({"a.png": None, "a.html": "<div class='ocr_page'>A</div>"}, "", "is hOCR"),
        ({"a.png": None, "a.json": "{}"}, "", "no image in .* has a text file"),
        ({"a.png": None, "list.txt": "a.png A"}, "list.txt", "without a tab"),
        ({"a.png": None, "list.txt": "a.png\tA\t0.9"}, "list.txt", "line 1: it has 3 values"),
        ({"a.png": None, "list.txt": "a.png\tA\n\na.png A"}, "list.txt", "line 3: it has no tab"),
        ({"a.png": None, "list.txt": 'a.png\t[{"points": []}]'}, "list.txt", "needs a transcription"),
        ({"data.mdb": "", "lock.mdb": ""}, "", "LMDB"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, given, message):
    with pytest.raises(InputError, match=message):
        opened(write(tmp_path, files) / given)


def test_a_folder_keeps_the_fingerprint_that_stored_runs_hold(tmp_path):
    write(tmp_path, {"a.png": None, "a.txt": "A\n", "b.png": None})
    problem = "b.png needs one text file beside it, and has none of .gt.txt, .txt, .md"
    rows = {"a.png": {"text": "A"}, "b.png": {"problem": problem}}
    content = [(name, (tmp_path / name).stat().st_size, row | {"image": None}) for name, row in rows.items()]
    assert opened(tmp_path, on_bad_row="skip")[0].fingerprint == digest(digest(content), [1])


def test_a_list_is_taken_literally(tmp_path):
    listed = '["a.png", "b.png"]\t"Yes"\r\na.png\t[1] 12.50\r\nb.png\t\r\n"a.png"\t"5"" x"'
    write(tmp_path, {"a.png": None, "b.png": None, "list.txt": listed}, "utf-16")
    expected = [("a.png", '"Yes"'), ("b.png", '"Yes"'), ("a.png", "[1] 12.50"), ("b.png", ""), ("a.png", '5" x')]
    assert pairs(opened(tmp_path / "list.txt")[0]) == expected


@pytest.mark.parametrize(
    ("truth", "prompt", "text"),
    [
        ('{"gt_parse": {"text_sequence": "Total"}, "meta": {"id": 7}}', "Free OCR.", "Total"),
        ('{"meta": 1, "gt_parse": {"nm": "caf\\u00e9", "n": [1.50]}}', "Free OCR.", '{"nm": "café", "n": [1.50]}'),
        ({"gt_parse": {"nm": "tea", "price": None}}, "Free OCR.", '{"nm": "tea"}'),
        ('{"gt_parses": [{"question": "Who?", "answer": "I"}, {"question": "Who?", "answer": "me"}]}', "Who?", "I"),
        ('{"total": 1.50}', "Free OCR.", '{"total": 1.50}'),
    ],
)
def test_donut(tmp_path, truth, prompt, text):
    noise(tmp_path / "a.png", 40, 30)
    page = opened(write_lines(tmp_path / "rows.jsonl", [{"file_name": "a.png", "ground_truth": truth}]))[0][0]
    assert (page.prompt, page.text) == (f"<image>\n{prompt}", text)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "A"}, "it has no image"),
        ({"prompt": "Read it", "text": "A", "scan": "a.png"}, "--columns scan=image"),
        ({"messages": turns("Free OCR.", "A")}, "it has no image"),
        ({"prompt": "<image>Read it", "text": "A"}, "marker"),
        ({"messages": turns("Be brief", "Hi", "A", roles=("system", "user", "assistant"))}, "turns of system"),
    ],
)
def test_a_page_that_lost_its_picture_is_not_text_alone(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        opened(write_lines(tmp_path / "rows.jsonl", [row]))


def test_a_document_stays_on_one_side(tmp_path):
    rows = [{"image": noise(tmp_path / f"{n}.png", 8, 8, n).name, "text": "A", "doc_id": n % 4} for n in range(16)]
    _, held_out = opened(write_lines(tmp_path / "rows.jsonl", rows), val_ratio=0.25)
    assert len(held_out) == 4 and len({int(name[:-4]) % 4 for name, _ in pairs(held_out)}) == 1


def test_check_says_what_it_leaves_out_and_what_cannot_fit(ocr, base, tmp_path):
    write(tmp_path, {"a.png": None, "boxes/a.png": None, "boxes/a.txt": "<style>A\n"})
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    rows = [{"image": "a.png", "caption": text, "angle": 90, "writer": "I"} for text in ("", "x" * 9 + "\0")]
    held_out = [{"image": "copy.png", "text": "x" * length} for length in (4, 5)]
    printed = ocr(
        *("check", "--load", base, "--max-new-tokens", 4, "--columns", "caption=text", "--ignore-fields", "writer"),
        *("--data-path", write_lines(tmp_path / "a.jsonl", rows), tmp_path / "boxes"),
        *("--eval-data-path", write_lines(tmp_path / "b.jsonl", held_out)),
    )
    assert "in so many rows: angle (2). " in printed and "1 row(s) have an empty text" in printed
    assert "1 row(s) have an HTML head" in printed and "2 training row(s) are left out" in printed
    assert "1 row(s) have control characters" in printed
    assert printed.count("--max-new-tokens 4") == 1 and "1 time(s), a sample has a text of more tokens" in printed


def test_check_takes_the_input_of_predict(ocr, base, tmp_path):
    write(tmp_path, {"a.png": None, "list.txt": "a.png\n", "rows.jsonl": json.dumps({"image": "a.png"})})
    for name in ("list.txt", "rows.jsonl", ""):
        assert "1 usable" in ocr("check", "--load", base, "--data-path", tmp_path / name, "--unlabelled")
    (tmp_path / "b.png").write_text("no image")
    assert "1 bad row(s)" in ocr.refuses("check", "--load", base, "--images", tmp_path)
