"""What `tunebook.load` returns."""

from collections.abc import Callable
from typing import Any

from tunebook.core import InputError
from tunebook.core.data import Row
from tunebook.core.sources import resolve_source
from tunebook.core.training import evaluating
from tunebook.core.vlm import TextSample, generate

from .config import Config
from .data import Conversations, load_processor
from .evaluate import evaluate
from .model import load_model
from .reader import all_pages, open_asked
from .tiny import tiny_writer


class Predictor:
    def __init__(self, config: Config) -> None:
        source = resolve_source(config, tiny_writer(config))
        self._config, self._processor = config, load_processor(config, source)
        self._loaded = load_model(config, source, training=False)

    def predict(self, asked: Any, images: Any = None, **sampling: Any) -> Any:
        """Answers a question, a list of messages, or a row as in a data file. A list of those gives a list.

        `images` are one input's pictures or PDFs, as paths, bytes or PIL images. A result has the `prediction`, its
        `reasoning`, `confidence` and `reached_cap`. `sampling` takes `temperature`, `top_p` and `seed`.
        """
        is_one = not isinstance(asked, list | tuple) or _is_conversation(asked)
        if images is not None and not is_one:
            raise InputError('`images` go with one input. Give several as rows: {"query": ..., "images": [...]}')
        rows = [_as_row(each) for each in ([asked] if is_one else asked)]
        if images is not None:
            if rows[0].keys() & {"image", "images"}:
                raise InputError("this row has images of its own, so it takes no `images`")
            rows[0] = rows[0] | {"images": all_pages(images if isinstance(images, list | tuple) else [images])}
        config = self._config.with_sampling(**sampling)
        answered = evaluate(self._loaded, self._open(rows), config, scored=False).predictions if rows else []
        results = [{name: row[name] for name in row if name not in ("id", "reference")} for row in answered]
        return results[0] if is_one else results

    def stream(self, row: Row, show: Callable[[str], None]) -> tuple[str, bool]:
        """Shows the text so far after each token. Returns it, and whether it is whole. Every rank must call this."""
        dataset, model, dtype = self._open([row]), self._loaded.model, self._loaded.dtype
        sample, decode = dataset.load(0, 0), dataset.chat.encoder.decode

        def watch(_sample: TextSample, tokens: list[int]) -> bool:
            show(decode(tokens))
            return False

        limits: dict[str, Any] = {
            "stop_tokens": dataset.chat.stop_tokens,
            "max_new_tokens": self._config.max_new_tokens,
        }
        with evaluating(model, dtype):
            [output] = generate(model, [sample], dtype, sampling=self._config, watch=watch, **limits)
        return decode(output.tokens), output.stopped

    def _open(self, rows: list[Row]) -> Conversations:
        dataset = Conversations(open_asked(self._config, rows, "input"), self._processor, self._config, training=False)
        dataset.fingerprint = ""  # Nothing of it is worth caching.
        return dataset


def _is_conversation(values: Any) -> bool:
    return bool(values) and all(isinstance(value, dict) and value.keys() & {"role", "from"} for value in values)


def _as_row(asked: Any) -> Row:
    if isinstance(asked, dict):
        return asked
    if isinstance(asked, list | tuple):
        return {"messages": [*asked]}
    if not isinstance(asked, str):
        raise InputError(f"expected a question or a conversation, not {asked!r:.60}. Images go into `images`")
    return {"query": asked}
