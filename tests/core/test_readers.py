import base64
import csv
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import noise, write_lines
from tunebook import RunConfig
from tunebook.conversations.reading import parse_conversation
from tunebook.core.errors import BadRow, InputError
from tunebook.data import Reader, image_rows, images, open_inputs
from tunebook.data.finding import find_media
from tunebook.data.formats import json_csv as formats
from tunebook.data.rows import open_rows

texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12)
tables = st.lists(st.fixed_dictionaries({"image": st.just("a b.png"), "text": texts}), min_size=1, max_size=5)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
line_endings = st.sampled_from(["\n", "\r\n", "\r"])


def read_all(path, columns=()):
    rows = open_rows(path, columns)
    return [rows[index] for index in range(len(rows))]


@given(
    rows=tables,
    form=st.sampled_from(["lines", "array", "indented array", "indented objects"]),
    encoding=encodings,
    ending=line_endings,
)
def test_json_in_any_form(tmp_path_factory, rows, form, encoding, ending):
    indent = 2 if "indented" in form else None
    values = [rows] if "array" in form else rows
    path = tmp_path_factory.getbasetemp() / "rows.json"
    path.write_text(
        "\n" + "".join(json.dumps(value, indent=indent, ensure_ascii=False) + "\n\n" for value in values),
        encoding,
        newline=ending,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "CHUNK_CHARACTERS", 7)
        assert read_all(path) == rows


@given(rows=tables, delimiter=st.sampled_from(",;\t"), encoding=encodings, ending=line_endings, titled=st.booleans())
def test_csv_in_any_form(tmp_path_factory, rows, delimiter, encoding, ending, titled):
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    with path.open("w", encoding=encoding, newline=ending) as file:
        lines = [["Every image, with text"], []] * titled + [
            [" Image", "TEXT "],
            *([row["image"], row["text"]] for row in rows),
        ]
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(lines)
    assert read_all(path, ["image", "text"]) == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"a": 1\n{"a": 2}\n', "a.jsonl, line 1: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n{"a": "caf\xe9"}\n', "a.jsonl, line 2: not UTF-8"),
        ("a.json", b'[{"a": 1}, 7]', "a.json, row 2: expected a JSON object"),
        ("a.json", b'[{"a": 1}, {"a": 2}', "a.json, row 3: not valid JSON"),
        ("a.json", b'[{"a": 1}] [{"a": 2}]', "more text after"),
        ("a.json", b"", "has no rows"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "a.csv, line 3: it has 3 values"),
        ("a.csv", b'a,b\n1,"open\n2,3\n', "a.csv, line 2"),
        ("a.csv", b"x,y\n1,2\n", "no header"),
        ("a.csv", b"a,b\n1,caf\xe9\n", "a.csv, line 2: not UTF-8"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        open_inputs(RunConfig(data_path=tmp_path / name), Reader(parse=dict, columns=["a", "b"]))


@pytest.mark.parametrize("array", [False, True])
def test_large_files_are_indexed_not_held(tmp_path, array):
    rows, path = [{"n": n, "text": "x" * 4000} for n in range(20_000)], tmp_path / "large.json"
    path.write_text(json.dumps(rows)) if array else write_lines(path, rows)
    tracemalloc.start()
    records = open_inputs(RunConfig(data_path=path), Reader(parse=dict))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert records[7777] == rows[7777] and peak < path.stat().st_size / 8


def test_a_saved_dataset_with_embedded_images(tmp_path):
    data = noise(tmp_path / "a.png", 4, 4).read_bytes()
    rows = [
        {"query": "<image>?", "response": str(n), "images": [{"bytes": data, "path": "gone.png"}]} for n in range(2)
    ]
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    for name, row in zip(names, rows, strict=True):
        table = pyarrow.Table.from_pylist([row])
        with pyarrow.ipc.new_stream(tmp_path / name, table.schema) as stream:
            stream.write(table)
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    assert read_all(tmp_path) == rows and parse_conversation(rows[1], tmp_path).media == [("image", data)]


def test_parquet_is_unpacked_once_and_mapped(tmp_path, monkeypatch):
    rows = [{"n": n, "text": f"{n:04000}", "kind": "ab"[n % 2]} for n in range(5000)]
    table = pyarrow.Table.from_pylist(rows)
    table = table.set_column(2, "kind", table["kind"].dictionary_encode())
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=999)
    assert read_all(tmp_path / "a.parquet") == rows
    monkeypatch.delattr(pyarrow.parquet, "ParquetFile")
    before, again = pyarrow.total_allocated_bytes(), open_rows(tmp_path / "a.parquet")
    assert pyarrow.total_allocated_bytes() - before < table.nbytes / 100
    assert again[4321] == rows[4321] and again.where(4321).endswith("a.parquet, row 4322")


def test_a_damaged_parquet_file_or_an_unusable_cache_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").write_bytes(b"PAR1 and then nothing")
    with pytest.raises(InputError, match=r"a\.parquet: cannot be read"):
        open_rows(tmp_path / "a.parquet")
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "a.parquet"))
    with pytest.raises(InputError, match="TUNEBOOK_CACHE"):
        open_rows(tmp_path / "a.parquet")


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_a_wrong_byte_far_into_a_file_gets_its_line(tmp_path, ending):
    (tmp_path / "a.csv").write_bytes(ending.join([b"a,b", *[b"1,2"] * 9000, b"1,caf\xe9", b"3,4"]))
    with pytest.raises(InputError, match="line 9002: not UTF-8"):
        open_rows(tmp_path / "a.csv", ["a"])


def test_every_conversation_form_is_the_same_conversation(tmp_path):
    data = noise(tmp_path / "图 片/a.png", 4, 4).read_bytes()
    path, uri = "图 片\\a.png", "data:image/png;base64," + base64.b64encode(data).decode()
    answer = {"role": "assistant", "content": 4}
    forms = [
        {"messages": [{"role": "user", "content": "<image>Count."}, answer], "images": [path]},
        {"conversations": [{"from": "human", "value": "<image>Count."}, {"from": "gpt", "value": "4"}], "image": path},
        {"query": f"<img>{path}</img>Count.", "response": "4"},
        {"instruction": "<image>Count.", "input": "", "output": 4, "images": [{"bytes": data, "path": None}]},
        {
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": uri}},
                        {"type": "text", "text": "<IMG_CONTEXT>\nCount."},
                    ],
                },
                answer,
            ]
        },
    ]
    expected = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Count."}]},
        answer | {"content": "4"},
    ]
    for form in forms:
        conversation = parse_conversation(form, tmp_path)
        assert conversation.messages == expected
        assert conversation.media in ([("image", data)], [("image", tmp_path / "图 片/a.png")])


def test_tool_calls_in_any_form(tmp_path):
    call = {"name": "f", "arguments": {"x": 1}}
    question, result = {"role": "user", "content": "?"}, {"role": "tool", "content": "2"}
    openai = {"role": "assistant", "tool_calls": [{"function": call | {"arguments": '{"x": 1}'}}], "content": None}
    factory = {"from": "function_call", "value": json.dumps(call)}
    first, second = (
        parse_conversation({"messages": [question, turn, result], "tools": "[{}]"}, tmp_path)
        for turn in (openai, factory)
    )
    assert first == second and first.messages[1]["tool_calls"][0]["function"] == call and first.tools == [{}]


def test_a_remote_image_is_refused(tmp_path):
    with pytest.raises(BadRow, match="is remote"):
        find_media("http://127.0.0.1:1/a.png", tmp_path)


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.new("L", (1, 1), 90), "png", (90, 90, 90)),
        (Image.fromarray(np.full((2, 2), 90 * 257, dtype=np.uint16)), "png", (90, 90, 90)),
        (Image.new("RGB", (2, 2), (255, 0, 0)).convert("P"), "gif", (255, 0, 0)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "tif", (255, 0, 0)),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 51)), "png", (204, 204, 204)),
    ],
)
def test_any_picture_becomes_rgb(tmp_path, image, suffix, expected):
    image.save(tmp_path / f"a.{suffix}")
    assert images.load_image(tmp_path / f"a.{suffix}").getpixel((0, 0)) == expected


def test_exif_rotation_and_the_pixel_limit(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "a.JPG", exif=exif)
    assert images.load_image(tmp_path / "a.JPG").size == images.image_size(tmp_path / "a.JPG") == (10, 30)
    monkeypatch.setattr(images, "MAX_PIXELS", 299)
    with pytest.raises(BadRow, match="limit of 299 pixels"):
        images.load_image(tmp_path / "a.JPG")


def test_an_image_in_an_unread_form_is_a_bad_row_unless_it_has_a_readable_twin(tmp_path):
    for name in ("a.CR2", "b.dcm"):
        (noise(tmp_path / "a.jpg", 8, 8).parent / name).write_bytes(b"?")
    reader = Reader(parse=lambda row: row.take("image"), open=lambda path: image_rows([path]))
    with pytest.raises(InputError, match=r"^\S+b.dcm is an image in a form that is not read"):
        open_inputs(RunConfig(data_path=tmp_path), reader)
    assert len(open_inputs(RunConfig(data_path=tmp_path, on_bad_row="skip"), reader)) == 1
