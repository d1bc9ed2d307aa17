"""What `tunebook.load` returns."""

from dataclasses import replace
from functools import partial
from typing import Any

from tunebook.sources import resolve_source
from tunebook.vlm import read_documents

from .config import Config
from .data import Pages
from .inputs.pages import FORMAT
from .model.parts import load_model
from .model.source import load_processor
from .model.tiny import write_tiny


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
        config = self._config.with_sampling(**sampling)
        config = replace(config, prompt=prompt, undecided=()) if prompt else config
        make_dataset = partial(Pages, processor=self._processor, config=config, training=False)
        return read_documents(FORMAT, self._loaded, make_dataset, documents, config)
