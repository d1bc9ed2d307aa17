"""For a recipe's `Predictor`: inputs that come from no file."""

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from tunebook.data.finding import find_media
from tunebook.data.in_memory import images_given
from tunebook.data.media import is_document, pages_of
from tunebook.data.opening import open_inputs
from tunebook.data.rows import Row, Rows
from tunebook.data.selection import Selection
from tunebook.settings.pages import PageConfig
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.pages.dataset import PageDataset
from tunebook.vlm.pages.rows import PageFormat
from tunebook.vlm.pages.scores import evaluate_pages

MakeDataset = Callable[[Selection[Any]], PageDataset]


def read_documents(
    form: PageFormat, loaded: Loaded, make_dataset: MakeDataset, documents: Any, config: PageConfig
) -> Any:
    """A result for one PDF or image, or a list of them for an iterable or a folder."""
    given, is_one = images_given(documents, is_document)
    pages = [(pages_of(find_media(document, Path())), file) for document, file in given]
    rows = [{"image": page} for own, _ in pages for page in own]
    read = iter(answer_rows(form, loaded, make_dataset, rows, config, name="documents", unit="page"))
    results = [_joined(islice(read, len(own))) | ({"file": file} if file else {}) for own, file in pages]
    return results[0] if is_one else results


def answer_rows(
    form: PageFormat,
    loaded: Loaded,
    make_dataset: MakeDataset,
    rows: list[Row],
    config: PageConfig,
    *,
    name: str = "input",
    unit: str = "row",
) -> list[dict[str, Any]]:
    """The rows are as in a data file. An error calls each a `unit` of `name`."""
    if not rows:
        return []
    opened = Rows.from_values(Path(name), enumerate(rows, start=1), fingerprint="", unit=unit)
    dataset = make_dataset(open_inputs(config, form.reader(config, needs_text=False), opened))
    dataset.fingerprint = ""  # Nothing of it is worth caching.
    results = map(form.with_layout, evaluate_pages(form, loaded, dataset, config, scored=False).predictions)
    return [{key: row[key] for key in row if key not in ("id", "reference")} for row in results]


def _joined(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    pages = [{"page": number, **row} for number, row in enumerate(rows, start=1)]
    fields = {name: [page[name] for page in pages] for name in ("values", "confidences") if name in pages[0]}
    return {
        **{name: own[0] if len(pages) == 1 else own for name, own in fields.items()},
        "prediction": "\n\n".join(page["text"].strip() for page in pages),
        "confidence": min(page["confidence"] for page in pages),
        "reached_cap": any(page["reached_cap"] for page in pages),
        "pages": pages,
    }
