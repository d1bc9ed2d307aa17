"""What `tunebook.load` returns."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tunebook.data import Rows, find_media, images_given, is_document, open_inputs, pages_of
from tunebook.sources import resolve_source

from .config import Config
from .data import Pages
from .evaluate import evaluate
from .inputs.reader import page_reader
from .model.parts import load_model
from .model.source import load_processor
from .model.tiny import write_tiny
from .verbs.predict import with_layout


class Predictor:
    def __init__(self, config: Config) -> None:
        source = resolve_source(config, write_tiny)
        self._config, self._processor = config, load_processor(config, source)
        self._loaded = load_model(config, source, self._processor, training=False)

    def predict(self, documents: Any, *, prompt: str | None = None, **sampling: Any) -> Any:
        """Reads a PDF or an image, given as a path, bytes, an open file, an array or a PIL image.

        Any iterable of them gives a list. So does a folder, and each result then names its `file`.

        A result has the document's Markdown as `prediction`, the `confidence` of its least sure page, whether
        any page `reached_cap` and so lacks its end, and its `pages` as in predictions.jsonl. `sampling` takes
        `temperature`, `top_p` and `seed`.
        """
        given, is_one = images_given(documents, is_document)
        config = self._config.with_sampling(**sampling)
        config = replace(config, prompt=prompt, undecided=()) if prompt else config
        pages = [(pages_of(find_media(document, Path())), file) for document, file in given]
        rows = iter(self._read([page for own, _ in pages for page in own], config) if pages else ())
        results = [_joined([*islice(rows, len(own))]) | ({"file": file} if file else {}) for own, file in pages]
        return results[0] if is_one else results

    def _read(self, pages: list[Any], config: Config) -> list[dict[str, Any]]:
        values = enumerate(({"image": page} for page in pages), start=1)
        rows = Rows.from_values(Path("documents"), values, fingerprint="", unit="page")
        dataset = Pages(
            open_inputs(config, page_reader(config, needs_text=False), rows), self._processor, config, training=False
        )
        dataset.fingerprint = ""  # Nothing of it is worth caching.
        return evaluate(self._loaded, dataset, config, scored=False).predictions


def _joined(rows: list[dict[str, Any]]) -> dict[str, Any]:
    pages = [{"page": number, **with_layout(row)} for number, row in enumerate(rows, start=1)]
    return {
        "prediction": "\n\n".join(page["text"].strip() for page in pages),
        "confidence": min(page["confidence"] for page in pages),
        "reached_cap": any(page["reached_cap"] for page in pages),
        "pages": [{name: page[name] for name in page if name not in ("id", "reference")} for page in pages],
    }
