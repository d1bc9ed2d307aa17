"""What `tunebook.load` returns, and the `chat` verb."""

from collections.abc import Callable
from typing import Any

from tunebook import InputError
from tunebook.conversations import all_pages, chat_in_terminal, rows_asked
from tunebook.data import Row
from tunebook.sources import resolve_source
from tunebook.vlm import Dialogue

from .config import Config
from .data import Conversations, load_processor
from .evaluate import evaluate
from .inputs.reader import open_asked
from .inputs.turns import NO_THINK
from .model.parts import load_model
from .model.tiny import tiny_writer


class Predictor:
    def __init__(self, config: Config) -> None:
        source = resolve_source(config, tiny_writer(config))
        self._config, self._processor = config, load_processor(config, source)
        self._loaded = load_model(config, source, training=False)
        self._dialogue: Dialogue | None = None

    def predict(self, asked: Any, images: Any = None, **sampling: Any) -> Any:
        """Answers a question, a list of messages, or a row as in a data file. A table or any iterable gives a list.

        `images` go with one input: images or PDFs, as paths, bytes, open files, arrays, PIL images or a folder. A
        result has the `prediction`, its `reasoning`, `confidence` and `reached_cap`. `sampling` takes `temperature`,
        `top_p` and `seed`.
        """
        rows, is_one = rows_asked(asked, images)
        config = self._config.with_sampling(**sampling)
        answered = evaluate(self._loaded, self._open(rows), config, scored=False).predictions if rows else []
        results = [{name: row[name] for name in row if name not in ("id", "reference")} for row in answered]
        return results[0] if is_one else results

    def stream(self, row: Row, show: Callable[[str], None]) -> tuple[str, bool]:
        """Shows the text so far after each token. Returns it, and whether it is whole. Every rank must call this."""
        dataset, config = self._open([row]), self._config
        options = {"stop_tokens": dataset.chat.stop_tokens, "max_new_tokens": config.max_new_tokens, "sampling": config}
        self._dialogue, decode = self._dialogue or Dialogue(self._loaded, **options), dataset.chat.encoder.decode
        output = self._dialogue.answer(dataset.load(0, 0), lambda tokens: show(decode(tokens)))
        return decode(output.tokens), output.stopped

    def _open(self, rows: list[Row]) -> Conversations:
        dataset = Conversations(open_asked(self._config, rows, "input"), self._processor, self._config, training=False)
        dataset.fingerprint = ""  # Nothing of it is worth caching.
        return dataset


def run_chat(config: Config) -> None:
    if config.data_path:
        raise InputError("chat takes no --data-path; `predict` answers a file")
    for name in dict(config.undecided).keys() - {"prompt"}:
        config.default_for_row(name)  # It raises now what it would at each question.
    images = all_pages(config.images)
    chat_in_terminal(Predictor(config).stream, config.question, images, switches=[NO_THINK])
