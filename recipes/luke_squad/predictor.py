"""What `tunebook.load` returns."""

import io
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook import InputError
from tunebook.data import files_under, lower_keys, read_text, table_rows
from tunebook.sources import resolve_source

from .config import Config
from .evaluate import evaluate, load_answering
from .inputs.answers import ANSWER_COLUMNS, START_COLUMNS
from .inputs.reader import FILE_NAME, read_passage
from .model.answering import windows_in_memory
from .model.pretrained import describe_pretrained
from .model.tiny import write_tiny

KEPT = ("prediction", "confidence", "start", "end", "top")
NOUNS = {"question": "questions", "context": "passages", "title": "titles"}
NOT_READ = ("id", "is_impossible", "plausible_answers", *ANSWER_COLUMNS, *START_COLUMNS)


class Predictor:
    def __init__(self, config: Config) -> None:
        source = resolve_source(config, write_tiny)
        self._pretrained = describe_pretrained(config, source)
        self._loaded, self._config = load_answering(config, source, self._pretrained)
        self._linker = self._pretrained.linker(config)

    def predict(self, question: Any, context: Any = None, *, title: Any = None, top_k: int | None = None) -> Any:
        """Answers a question about a passage, which is text, an open file, or the `Path` of a text file.

        Any of `question`, `context` and `title` may be an iterable, which gives a list; a single one then goes with
        all. The `Path` of a folder stands for its files, and each result names its `file`. Without `context`,
        `question` is a row as in a data file, or an iterable, a DataFrame or a `datasets.Dataset` of them.

        A result has the `prediction`, its `confidence`, and its `start` and `end` in the passage. With `top_k`, its
        `top` lists so many places that do not overlap. `title` names the article in `mention_candidates`.
        """
        config = self._config if top_k is None else replace(self._config, top_k=top_k)
        files = _files_in(context)
        if context is None:
            rows, is_single = _rows(question, title), isinstance(question, Mapping)
        else:
            columns = {"question": question, "context": files or context, "title": title}
            rows, is_single = _zipped(columns), not any(map(_is_several, columns.values()))
        if not rows:
            return []
        rows = [row | {"context": self._passage(row["context"])} if "context" in row else row for row in rows]
        dataset = windows_in_memory(rows, self._pretrained, self._linker, config)
        answers = evaluate(self._loaded, dataset, config, scored=False).predictions
        results = [{name: answer[name] for name in KEPT if name in answer} for answer in answers]
        for result, file in zip(results, files, strict=False):
            result["file"] = file
        return results[0] if is_single else results

    def _passage(self, given: Any) -> Any:
        """A string never opens a file, since it may come from a stranger."""
        if isinstance(given, str) and FILE_NAME.fullmatch(given):
            raise InputError(f"the passage {given} looks like a file's name. Give a file as a `pathlib.Path`")
        if isinstance(given, os.PathLike):
            return read_passage(Path(given), self._config.encoding)
        content = given.read() if hasattr(given, "read") else given
        if isinstance(content, bytes):
            return read_text(Path("the passage"), io.BufferedReader(io.BytesIO(content)), self._config.encoding)
        return content


def _is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not (isinstance(value, str | bytes | Mapping) or hasattr(value, "read"))


def _files_in(context: Any) -> list[Path]:
    if not (isinstance(context, os.PathLike) and Path(context).is_dir()):
        return []
    if not (files := [*files_under(Path(context))]):
        raise InputError(f"{context} has no files")
    return files


def _zipped(columns: dict[str, Any]) -> list[dict[str, Any]]:
    several = {name: [*value] for name, value in columns.items() if _is_several(value)}
    if len(lengths := {*map(len, several.values())}) > 1:
        raise InputError("there are " + " for ".join(f"{len(own)} {NOUNS[name]}" for name, own in several.items()))
    return [
        _known(columns | {name: own[number] for name, own in several.items()})
        for number in range(max(lengths, default=1))
    ]


def _rows(given: Any, title: Any) -> list[dict[str, Any]]:
    rows = [*table_rows(given)] if _is_several(given) else [given]
    if not all(isinstance(row, Mapping) for row in rows):
        raise InputError("predict takes a question and its `context`, or rows that each have both")
    return [_known({"title": title}) | _known(lower_keys(dict(row))) for row in rows]


def _known(row: dict[str, Any]) -> dict[str, Any]:
    """Without labels and empty cells, which pandas gives as NaN."""
    return {
        name: value
        for name, value in row.items()
        if not (name in NOT_READ or value is None or (isinstance(value, float) and math.isnan(value)))
    }
