"""What `tunebook.load` returns."""

from pathlib import Path
from typing import Any

from tunebook import InputError
from tunebook.data import Rows, open_inputs
from tunebook.sources import resolve_source

from .config import Config
from .data import Windows
from .evaluate import evaluate, warn_of_missing_candidates
from .inputs.entities import Linker, read_candidates
from .inputs.features import build_features
from .inputs.reader import FILE_NAME, question_reader, read_passage
from .model.loading import load_model
from .model.pretrained import describe_pretrained
from .model.tiny import write_tiny


class Predictor:
    def __init__(self, config: Config) -> None:
        source = resolve_source(config, write_tiny)
        warn_of_missing_candidates(config, source)
        self._config, self._pretrained = config, describe_pretrained(config, source)
        self._loaded = load_model(config, source, self._pretrained, training=False)
        candidates = read_candidates(config.mention_candidates, config.encoding) if config.mention_candidates else None
        uses_entities = config.entities and self._pretrained.has_entities
        self._linker = (
            Linker(self._pretrained.entity_vocabulary, candidates, config.language) if uses_entities else None
        )

    def predict(self, question: Any, context: Any, *, title: str | None = None) -> Any:
        """Answers a question about a passage, which is text or the `Path` of a text file. Lists give a list.

        One question or passage goes with all of the other list. A result has the `prediction`, its `confidence`, and
        its `start` and `end` in the passage. `title` names the article in `mention_candidates`.
        """
        lengths = {len(each) for each in (question, context) if isinstance(each, list | tuple)}
        if not lengths:
            return self.predict([question], context, title=title)[0]
        if len(lengths) > 1:
            raise InputError(f"there are {len(question)} questions for {len(context)} passages")
        questions, contexts = (
            each if isinstance(each, list | tuple) else [each] * max(lengths) for each in (question, context)
        )
        values = [
            {"question": asked, "context": self._passage(given), "title": title}
            for asked, given in zip(questions, contexts, strict=True)
        ]
        kept = ("prediction", "confidence", "start", "end")
        return [{name: row[name] for name in kept} for row in self._answer(values)] if values else []

    def _passage(self, given: Any) -> Any:
        """A string never opens a file, since it may come from a stranger."""
        if isinstance(given, str) and FILE_NAME.fullmatch(given):
            raise InputError(f"the passage {given} looks like a file's name. Give a file as a `pathlib.Path`")
        return read_passage(given, self._config.encoding) if isinstance(given, Path) else given

    def _answer(self, values: list[dict[str, Any]]) -> list[dict[str, Any]]:
        config, rows = self._config, Rows.from_values(Path("input"), enumerate(values, start=1), fingerprint="")
        records = open_inputs(config, question_reader(config, "nothing"), rows)
        features, _ = build_features(records, self._pretrained, self._linker, config)
        dataset = Windows(records, self._pretrained, config, training=False, features=features)
        return evaluate(self._loaded, dataset, config, scored=False).predictions
