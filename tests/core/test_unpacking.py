"""A small file that unpacks to gigabytes is refused, and an honest large one opens."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

from tests.documents import write_plain_pdf
from tunebook import InputError
from tunebook.data import open_rows
from tunebook.data.formats import limits

MIB = 2**20
CAPPED = """
import resource, sys, time
from pathlib import Path
from tunebook import InputError
from tunebook.data import load_image, open_rows
from tunebook.documents.formats.xml_files import read_layout
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
path, start = Path(sys.argv[1]), time.process_time()
try:
    {".pdf": load_image, ".xml": lambda path: read_layout(path, None)}.get(path.suffix, lambda path: open_rows(path, ["text"]))(path)
except Exception as error:
    print(f"{time.process_time() - start + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]):.1f} {error}")
"""  # noqa: E501


def write_stream(path, mib):
    pack = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}[path.suffix]
    step = min(mib, 16)
    path.write_bytes(pack(b"{}\n " * (step * MIB // 4)) * (mib // step))


def write_zip(path, mib):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("a", "w", force_zip64=True) as file:
        file.writelines([b" " * MIB] * mib)


def write_sheet(path, pieces, text="a"):
    """With these pieces of XML after the cell A2."""
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "text", text
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            before, end, after = part.partition(b"</sheetData>")
            with archive.open(name, "w", force_zip64=True) as file:
                file.writelines([before, *pieces, after] if end else [part])


def write_workbook(path, mib):
    write_sheet(path, [*[b"<row><c><v>1</v></c></row>" * (MIB // 26)] * mib, b"</sheetData>"])


def write_merged(path, mib):
    rows = b'<row><c/><c t="b"><v>1</v></c></row>' * (mib * 32)
    write_sheet(path, [rows, b'</sheetData><mergeCells><mergeCell ref="A2:XFD1048576"/></mergeCells>'], "a" * 32767)


def write_repeats(path, mib):
    column = pyarrow.DictionaryArray.from_arrays(np.zeros(64, np.int32), ["a" * (mib * MIB // 64)])
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), path, compression="zstd", store_schema=False)


def write_values(path, mib):
    table = pyarrow.table({"text": ["a" * MIB]})
    with pyarrow.parquet.ParquetWriter(path, table.schema, compression="gzip", use_dictionary=False) as writer:
        for _ in range(mib):
            writer.write(table)


def write_arrow(path, mib):
    table = pyarrow.table({"text": ["a" * MIB]})
    with pyarrow.ipc.new_stream(path, table.schema, options=pyarrow.ipc.IpcWriteOptions(compression="zstd")) as writer:
        for _ in range(mib):
            writer.write(table)


def write_pdf(path, mib):
    packer = zlib.compressobj()
    content = (b"".join(packer.compress(b" " * MIB) for _ in range(mib)) + packer.flush()).hex()
    stream = f"<</Filter[/ASCIIHexDecode/FlateDecode]/Length {len(content)}>>\nstream\n{content}\nendstream"
    write_plain_pdf(path, page="/Contents 4 0 R", objects=[stream])


PACKED = {
    **dict.fromkeys(("a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz"), write_stream),
    "a.jsonl.zip": write_zip,
    "a.xlsx": write_workbook,
    "merged.xlsx": write_merged,
    "repeats.parquet": write_repeats,
    "values.parquet": write_values,
    "a.arrow": write_arrow,
}
OTHERS = {
    "a.pdf": write_pdf,
    "wide.xml": lambda path, _: path.write_text(f"<alto>{'<a/>' * 20_000_000}</alto>"),
    "deep.xml": lambda path, _: path.write_text(f"<alto>{'<a>' * 200}{'</a>' * 200}</alto>"),
}


@pytest.fixture
def without_allowance(monkeypatch):
    """So that the ratios alone decide, as they do for large files."""
    for limit in vars(limits).values():
        if isinstance(limit, limits.UnpackLimit):
            monkeypatch.setitem(vars(limit), "always_allowed", 0)


@pytest.mark.parametrize("name", PACKED)
def test_a_file_past_its_ratio_is_refused(tmp_path, without_allowance, name):
    PACKED[name](tmp_path / name, 6)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        open_rows(tmp_path / name, ["text"])


def test_rows_that_share_a_long_prompt_open(tmp_path, without_allowance):
    random = np.random.default_rng(0)
    rows = [{"system": "Answer in one word. " * 100, "text": random.bytes(8).hex()} for _ in range(500)]
    lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "a.jsonl.xz").write_bytes(lzma.compress(lines))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", compression="zstd")
    book = openpyxl.Workbook()
    for row in (rows[0].keys(), *(row.values() for row in rows)):
        book.active.append([*row])
    book.save(tmp_path / "a.xlsx")
    for path in tmp_path.iterdir():
        assert open_rows(path, ["text"])[499] == rows[499]


@pytest.mark.scale
@pytest.mark.parametrize("name", PACKED | OTHERS)
def test_two_gigabytes_are_refused_within_seconds_and_a_cap_on_memory(tmp_path, name):
    (PACKED | OTHERS)[name](tmp_path / name, 2048)
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path / name], capture_output=True, text=True, check=True)
    print(name, (tmp_path / name).stat().st_size, done.stdout)
    assert "the limit" in done.stdout and float(done.stdout.split()[0]) < 10
