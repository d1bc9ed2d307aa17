"""olmOCR-Bench's files, in which each line is a test of a page. A page becomes a row, with its tests as `checks`."""

import re
from collections import defaultdict
from pathlib import Path

from tunebook.core.errors import BadRow, InputError
from tunebook.data.rows import Row, Rows, open_rows

FIRST_BYTES = 2**14


def has_tests(path: Path) -> bool:
    if path.suffix.lower() != ".jsonl" or not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.read(FIRST_BYTES).replace(b"\0", b"").partition(b"}\n")[0]  # UTF-16 too
    return bool(
        re.search(rb'"pdf"\s*:', line) and re.search(rb'"type"\s*:\s*"(present|absent|order|table|math)"', line)
    )


def open_tests(path: Path, encoding: str | None) -> Rows:
    """The PDFs are in pdfs/ beside it, or else where its other paths would start."""
    tests, folder = open_rows(path, encoding=encoding), "pdfs/" * (path.parent / "pdfs").is_dir()
    pages: dict[tuple[str, str], list[tuple[int, Row]]] = defaultdict(list)
    for index in range(len(tests)):
        try:
            test = tests[index]
        except BadRow as error:  # No one can tell which page would lack a test.
            raise InputError(f"{tests.where(index)}: {error}") from None
        pages[str(test.get("pdf")), str(test.get("page", 1))].append((tests.number(index), test))
    rows = [
        (own[0][0], {"id": f"{pdf}#page={page}", "image": folder + pdf, "page": page, "checks": [t for _, t in own]})
        for (pdf, page), own in pages.items()
    ]
    return Rows.from_values(path, rows, unit="line")
