"""What `tunebook.load` returns."""

from dataclasses import replace
from functools import partial
from typing import Any

from tunebook.conversations import rows_asked
from tunebook.vlm import Exchanges, answer_rows, read_documents

from .config import Config
from .data import format_of, open_model
from .evaluate import load_model


class Predictor:
    def __init__(self, config: Config) -> None:
        self._config, (self._stock, source) = config, open_model(config)
        self._loaded = load_model(self._stock, source, config)

    def predict(self, documents: Any, *, prompt: str | None = None, **sampling: Any) -> Any:
        """Reads a PDF or an image, given as a path, bytes, an open file, an array or a PIL image.

        Any iterable of them, or a folder, gives a list. A result has the Markdown as `prediction`, a `confidence`,
        `reached_cap` and its `pages`. `sampling` takes `temperature`, `top_p` and `seed`.
        """
        config = self._config.with_sampling(**sampling)
        if prompt:
            config = replace(config, prompt=prompt, undecided=tuple(u for u in config.undecided if u[0] != "prompt"))
        make_dataset = partial(Exchanges, model=self._stock, config=config, training=False)
        return read_documents(format_of(self._stock), self._loaded, make_dataset, documents, config)

    def ask(self, asked: Any, images: Any = None, **sampling: Any) -> Any:
        """Answers a question about `images`, a list of messages, or a row as in a data file. Several give a list."""
        (rows, is_one), config = rows_asked(asked, images), self._config.with_sampling(**sampling)
        make_dataset = partial(Exchanges, model=self._stock, config=config, training=False)
        results = answer_rows(format_of(self._stock), self._loaded, make_dataset, rows, config)
        return results[0] if is_one else results
