"""Micro-batches by tokens, and input work that is done once."""

import json
import os
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunebook.core.errors import BadRow, InputError
from tunebook.data import rows
from tunebook.data.batches import Batches
from tunebook.data.formats import json_csv as formats
from tunebook.data.samples import Sample
from tunebook.data.sampling import Limits, pack
from tunebook.settings.language import LanguageConfig


@given(st.lists(st.integers(1, 150), min_size=1, max_size=40), st.integers(1, 50), st.booleans(), st.booleans())
def test_packing_keeps_every_sample_and_both_limits(lengths, most, padded, in_order):
    packed = pack(lengths, Limits(most, 100), padded=padded, in_order=in_order)
    flat = [position for members in packed for position in members]
    assert (flat if in_order else sorted(flat)) == list(range(len(lengths)))
    for own in ([lengths[position] for position in members] for members in packed):
        assert len(own) == 1 or (len(own) <= most and (len(own) * max(own) if padded else sum(own)) <= 100)


@dataclass
class Lengths:
    lengths: list
    fingerprint: str = "lengths"
    preprocessing: object = "as they are"
    measured: list = field(default_factory=list)

    def __len__(self):
        return len(self.lengths)

    def cost(self, index):
        self.measured.append(index)
        return self.lengths[index]

    def load(self, index, epoch):
        return Sample(index=index, tokens=self.lengths[index])


def batches(dataset, **settings):
    return Batches(dataset, LanguageConfig(device="cpu", num_workers=0, shuffle=False, seq_length=100, **settings))


@pytest.mark.parametrize(
    ("settings", "expected", "fill"),
    [
        ({}, [[70, 30], [60, 40], [20, 30]], 250 / 3),
        ({"balance": False}, [[60], [70, 30], [40, 20, 30]], 250 / 3),
        ({"micro_batch_tokens": 250}, [[60, 70, 30, 40, 20, 30]], 100),
        ({"micro_batch_tokens": 250, "micro_batch_size": 4}, [[60, 70, 30, 40], [20, 30]], 50),
        ({"micro_batch_size": 3, "balance": False}, [[60, 70, 30], [40, 20, 30]], None),
    ],
)
def test_the_flags_bound_a_micro_batch(settings, expected, fill):
    (batch,) = batches(Lengths([60, 70, 30, 40, 20, 30]), global_batch_size=6, **settings).after(0)
    assert [[sample.tokens for sample in micro_batch.samples] for micro_batch in batch.micro_batches] == expected
    assert batch.fill == pytest.approx(fill)


def test_padding_counts_against_the_limit():
    (batch,) = batches(Lengths([50, 10, 10, 10, 10]), global_batch_size=5).after(0, padded=True)
    assert [len(micro_batch.samples) for micro_batch in batch.micro_batches] == [2, 3]


def test_a_sample_is_measured_once_and_only_when_a_run_needs_it(tmp_path, monkeypatch):
    def measured(preprocessing="as they are", **settings):
        dataset = Lengths(list(range(1, 13)), preprocessing=preprocessing)
        list(batches(dataset, global_batch_size=4, micro_batch_size=2, **settings).after(0))
        return dataset.measured

    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path))
    assert measured(train_iters=1) == [0, 1, 2, 3]
    assert measured(epochs=3) == list(range(4, 12))
    assert measured(epochs=3) == []
    (table,) = (tmp_path / "costs").iterdir()
    table.write_bytes(b"torn")
    assert measured() == measured("smaller") == list(range(12))
    monkeypatch.setenv("TUNEBOOK_CACHE", str(table))  # no folder can be made there
    assert measured(epochs=2) == list(range(12))


@pytest.mark.parametrize("form", ["lines", "array"])
def test_a_large_file_is_indexed_once_until_it_changes(tmp_path, monkeypatch, form):
    path = tmp_path / "data.json"

    def write(*texts):
        values = [*({"text": text} for text in texts), 7]
        path.write_text("\n\n".join(map(json.dumps, values)) if form == "lines" else json.dumps(values, indent=1))

    def read():
        opened = rows.open_rows(path)
        with pytest.raises(BadRow, match="not 7"):
            opened[2]
        return opened.fingerprint, [(opened.where(index), opened[index]) for index in range(2)]

    write("café \ud83d", "two\nlines")
    expected = read()
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(rows, "LARGE_FILE_BYTES", 0)
    assert read() == expected
    with monkeypatch.context() as patch:
        for module, name in ((rows, "file_digest"), (formats, "json_values"), (rows.Rows, "from_json_lines")):
            patch.delattr(module, name)
        assert read() == expected

    earlier = path.stat()
    write("café \ud83d", "two\nlimes")
    os.utime(path, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))  # as a copy that keeps the times would
    changed = read()
    assert changed[0] != expected[0] and changed[1][1][1] == {"text": "two\nlimes"}
    assert len(list((tmp_path / "cache").rglob("index.npy"))) == 1
    monkeypatch.setenv("TUNEBOOK_CACHE", str(path))  # no folder can be made there
    assert read() == changed


def test_a_large_file_that_is_cut_short_is_refused_every_time(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "LARGE_FILE_BYTES", 0)
    (tmp_path / "data.json").write_text('[{"text": "a"}, {"text": ')
    for _ in range(2):
        with pytest.raises(InputError, match="row 2: not valid JSON"):
            rows.open_rows(tmp_path / "data.json")
