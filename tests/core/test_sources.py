"""From flags to records, with a reader that knows only `text`, `passage` and `image`."""

import bz2
import gzip
import json
import lzma
import os
import zipfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

from tests.helpers import ROOT, noise, write_lines
from tunebook import BadRow, InputError, RunConfig
from tunebook.cli.help import warn_of_ignored_flags
from tunebook.cli.parse import parse
from tunebook.core.files import digest, file_digest
from tunebook.data import LeftOut, Reader, find_media, load_image, open_evaluation, open_inputs, open_training, survey
from tunebook.data.sampling import MixedOrder


@dataclass(frozen=True)
class Config(RunConfig):
    tags: tuple[str, ...] = ()


PARSED = []


def parse_row(row):
    PARSED.append(1)
    if row.take("label") is False:
        raise LeftOut("they are marked as bad")
    if (text := row.take_text("text")) is None:
        raise BadRow("it has no text")
    for turn in row.take("turns", default=[]):
        row.inner(turn, "turns").take("role")
    image = row.take("image")
    return text, [*filter(None, [row.take("passage"), image and find_media(image, row.folder)])]


READER = Reader(parse=parse_row, columns=["text", "image"], shares=lambda record: record[1])


def configure(*flags):
    return parse(Config, ["train", "check"], ["check", *map(str, flags)], ROOT / "recipes/luke_squad").config


def texts(records):
    return records and [records[index][0] for index in range(len(records))]


def opened(*flags):
    return tuple(map(texts, open_training(configure("--data-path", *flags), READER)))


def write(path, *values, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"text": value, **fields} for value in values]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    return write_lines(path, rows)


def test_a_files_fingerprint_is_the_one_that_stored_runs_have(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a"}, {}, {"text": "b"}])
    records, _ = open_training(configure("--data-path", path, "--on-bad-row", "skip"), READER)
    assert records.fingerprint == digest(file_digest(path), [1]) and [records.id(0), records.id(1)] == ["1", "3"]


def test_files_globs_and_repeated_flags_all_count(tmp_path):
    first, second = write(tmp_path / "a.jsonl", "1"), write(tmp_path / "more/b.jsonl", "2")
    write(tmp_path / "more/c.jsonl", "3")
    assert opened(first, "--data-path", second) == opened(first, second) == (["1", "2"], None)
    assert opened(tmp_path / "more/*.jsonl", first) == opened(tmp_path / "more", first) == (["2", "3", "1"], None)
    (tmp_path / "job.yaml").write_text(json.dumps({"data_path": [str(first), str(second)]}))
    assert configure("--config", tmp_path / "job.yaml").data_paths == (first, second)
    assert configure("--config", tmp_path / "job.yaml", "--data_path", second).data_paths == (second,)
    with pytest.raises(InputError, match="would be read twice"):
        opened(second, tmp_path / "more")


def test_any_other_repeated_flag_is_named(capsys):
    warn_of_ignored_flags(
        Config(), "train", ["--lr", "1", "--seed", "2", "--lr=3", "--seed", "2", "--shuffle", "--no_shuffle"]
    )
    printed = capsys.readouterr().out
    assert "--lr is given 2 times, and only the last counts: 3" in printed
    assert "--shuffle is given" in printed and "--seed" not in printed


def test_yaml_values_are_what_they_would_be_on_the_command_line(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 010\nsave: 2026_12_25\nload: no\ntags: a:4 b\nshuffle: no\nepochs: 0.5")
    config = configure("--config", tmp_path / "a.yaml")
    assert (config.seed, config.save, config.load) == (10, Path("2026_12_25"), "no")
    assert (config.tags, config.shuffle, config.epochs) == (("a:4", "b"), False, 0.5)


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet", "data/test-0.parquet"),
        ("Training/a.jsonl", "Val/a.jsonl", "Testing/a.jsonl"),
        ("a.jsonl", "myValid2.jsonl", "a_test.jsonl"),
    ],
)
def test_test_rows_never_train(tmp_path, names):
    paths = [write(tmp_path / "set" / name, text) for name, text in zip(names, "abc", strict=True)]
    for given in ([tmp_path / "set"], [tmp_path / "set/**/*.*"]):
        assert opened(*given) == (["a"], ["b"])
    choice = ["--splits", "a.jsonl=train"] * (names[0] == "a.jsonl")
    assert texts(open_evaluation(configure("--eval-data-path", tmp_path / "set", *choice), READER)) == ["b"]
    assert sorted(texts(open_inputs(configure("--data-path", tmp_path / "set"), READER))) == ["a", "b", "c"]
    paths.pop(1).unlink()
    assert opened(tmp_path / "set") == (["a"], ["c"])
    if paths[0].name != paths[1].name:
        assert opened(*paths) == (["a"], ["c"]) and opened(paths[1]) == (["c"], None)


def test_a_split_column_is_honoured_and_unlabelled_test_rows_stop_nothing(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("text,Split\na,Train\nb,test\nc,extra\nd,\n")
    assert opened(path, "--splits", "extra=skip") == (["a", "d"], ["b"])
    assert opened(path, "--ignore-fields", "split") == ([*"abcd"], None)
    write_lines(path := tmp_path / "a.jsonl", [{"text": "a", "split": "train"}, {"split": "test"}])
    assert opened(path) == (["a"], None) and "no row of the test split can be scored" in capsys.readouterr().out


def test_unused_fields_are_counted_renamed_and_silenced(tmp_path, capsys):
    rows = [{"Body": "a", "id": 1, "score": 2, "turns": [{"role": "x", "weight": 0}] * 2}, {"Body": "b", "score": 1}]
    path = write_lines(tmp_path / "a.jsonl", [*rows, {"Body": "c", "label": False}])
    assert opened(path, "--columns", "body=text") == (["a", "b"], None)
    printed = capsys.readouterr().out
    assert "score (2), turns.weight (1)." in printed and "1 row(s) are left out: they are marked as bad" in printed
    assert opened(path, "--columns", "body=text", "--ignore-fields", "score", "turns.weight", "label")[0] == [*"abc"]
    assert "warning" not in capsys.readouterr().out


def test_a_hub_layout_gives_its_subsets_and_splits(tmp_path, monkeypatch):
    for name in ("en/part-a", "en/part-b", "de/part-a"):
        write(tmp_path / f"{name}.parquet", name)
    configs = [
        {
            "config_name": "en",
            "data_files": [{"split": "train", "path": "en/*-a.*"}, {"split": "test", "path": "en/*-b.*"}],
        },
        {"config_name": "de", "data_files": "de/*"},
    ]
    (tmp_path / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\nA card.")
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: asked.append(options) or tmp_path)
    assert opened("hf://owner/name:en") == opened(f"{tmp_path}:en") == (["en/part-a"], ["en/part-b"])
    assert asked[-1]["allow_patterns"] == ["en/*-a.*", "en/*-b.*"]
    assert opened("hf://owner/name:en:test") == (["en/part-b"], None)
    assert opened("hf://datasets/owner/name:de") == (["de/part-a"], None)
    for given, message in (("", "has the subsets en, de"), (":fr", "subsets en, de"), (":en:dev", "no split dev")):
        with pytest.raises(InputError, match=message):
            opened(f"hf://owner/name{given}")


def test_validation_keeps_shared_pictures_and_passages_together_under_any_seed(tmp_path):
    """Rows n and n + 30 share a passage, and rows n + 30 and n + 60 a picture under two names."""
    rows = [{"text": str(n), "passage": f"passage {' ' * (n // 30)}{n % 30}"} for n in range(60)]
    rows += [{"text": str(n)} for n in range(60, 90)]
    for n in range(30, 90):
        rows[n]["image"] = noise(tmp_path / f"{n}.png", 4, 4, n % 30).name
    path = write_lines(tmp_path / "a.jsonl", rows)
    training, held_out = opened(path, "--val-ratio", 0.2)
    assert sorted(map(int, training + held_out)) == [*range(90)] and len(held_out) == 18
    assert not {int(text) % 30 for text in training} & {int(text) % 30 for text in held_out}
    assert opened(path, "--val-ratio", 0.2, "--seed", 7) == (training, held_out)
    few = opened(path, "--val-ratio", 0.2, "--max-samples", 5)
    assert [len(each) for each in few] == [5, 5] and {*few[0]} < {*training} and {*few[1]} < {*held_out}


def test_weights_repeat_a_source_or_take_a_new_fraction_of_it_each_epoch():
    sources = np.array([0] * 4 + [1] * 12 + [2] * 3)
    order, again = (MixedOrder(sources, [2.5, 0.25, 0], batch_size=5, seed=1) for _ in range(2))
    steps = [order.indices(step) for step in range(1, 13)]
    assert order.steps_per_epoch == 3 and steps == [again.indices(step) for step in range(12, 0, -1)][::-1]
    assert Counter(sources[sum(steps[:3], [])]) == {0: 10, 1: 3}  # noqa: RUF017
    assert Counter(index for step in steps for index in step) == dict.fromkeys(range(4), 10) | dict.fromkeys(
        range(4, 16), 1
    )


def test_a_large_files_check_is_kept_until_it_or_its_pictures_change(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "CACHED_FROM_ROWS", 2)
    picture = noise(tmp_path / "pictures/a.png", 4, 4)
    config = configure("--data-path", write(tmp_path / "a.jsonl", "a", "b", image="pictures/a.png"))

    def parsed(config=config):
        PARSED.clear()
        open_training(config, READER)
        return len(PARSED)

    assert [parsed(), parsed(), parsed(replace(config, lr=1)), parsed(replace(config, ignore_fields=("a",)))] == [
        2,
        0,
        0,
        2,
    ]
    picture.unlink()
    with pytest.raises(InputError, match="does not exist"):
        parsed()


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zipfile])
@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", '{"text": 12.50}\n'), ("a.csv", "text\n12.50\n"), ("a.json", '[{"text": 12.50}]')]
)
def test_compressed_files_and_numbers_as_written(tmp_path, module, name, content):
    path = tmp_path / (name + {gzip: ".gz", bz2: ".bz2", lzma: ".xz", zipfile: ".zip"}[module])
    if module is zipfile:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, content)
    else:
        path.write_bytes(module.compress(content.encode()))
    assert opened(path) == (["12.50"], None)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match=path.name):
        opened(path)


@pytest.mark.parametrize(("name", "form"), [("a.csv", "text\n{}\n"), ("a.jsonl", '{{"text": "{}"}}\n')])
@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "Café 5 €"), ("gbk", "划痕")])
def test_an_encoding_is_named_and_never_guessed(tmp_path, name, form, encoding, text):
    (tmp_path / name).write_text(form.format(text), encoding)
    with pytest.raises(InputError, match="--encoding"):
        opened(tmp_path / name)
    assert opened(tmp_path / name, "--encoding", encoding) == ([text], None)


def test_tab_separated_quotes_fuse_no_rows(tmp_path):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Come in\n2\tand sit down"\n3\t"Yes"\n')
    assert opened(path)[0] == ['"Come in', 'and sit down"', '"Yes"']
    path.write_text('id\ttext\n1\t"two\nlines"\n2\t"""Yes"""\n')
    assert opened(path)[0] == ["two\nlines", '"Yes"']


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "train"
    for row in (["A title"], [], ["Text"], [12.5], [7], ["007"], [0.1 + 0.2]):
        book.active.append(row)
    book.active["A4"].number_format, book.active["A5"].number_format = "0.00", "000"
    for row in (["text"], ["held out"]):
        (book["test"] if "test" in book else book.create_sheet("test")).append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert opened(path) == (["12.50", "007", "007", "0.3"], ["held out"])
    book.active.append(["=1+1"])
    book.save(path)
    with pytest.raises(InputError, match="row 8: the formula in A8 has no value"):
        opened(path)


def test_a_valid_file_of_another_kind_is_not_called_broken(tmp_path):
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(InputError, match="an old Excel workbook"):
        opened(tmp_path / "a.xls")
    with pytest.raises(BadRow, match="is a DjVu document"):
        load_image(b"AT&TFORM")


def test_several_cores_find_what_one_finds(tmp_path, monkeypatch):
    monkeypatch.setattr("tunebook.data.survey.CACHED_FROM_ROWS", 10)
    monkeypatch.setattr("tunebook.data.survey.ROWS_PER_PART", 7)
    monkeypatch.setattr("tunebook.data.workers.usable_cores", lambda: 2)
    path = write_lines(tmp_path / "a.jsonl", [{"text": str(n % 30)} if n % 9 else {} for n in range(50)])
    flags = ["--data-path", path, "--val-ratio", 0.2, "--on-bad-row", "skip", "--num-workers"]
    one, several = (open_training(configure(*flags, count), replace(READER, purpose=str(count))) for count in (0, 2))
    assert [*map(texts, one)] == [*map(texts, several)] and one[0].problems == several[0].problems != []

    def fail(row):
        raise InputError(f"in {os.getpid()}")

    with pytest.raises(InputError, match=rf"^in (?!{os.getpid()}$)\d+$"):
        open_training(configure(*flags, 2), replace(READER, parse=fail))
