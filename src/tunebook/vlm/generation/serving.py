"""Helps a recipe write how its model is run into an export's files, where transformers and servers find it."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tunebook.core.files import read_json, write_json, write_text


def edit_json(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    """Does nothing if the file is not there."""
    if path.is_file():
        change(content := read_json(path))
        write_json(path, content)


def template_text(text: str) -> str:
    """Any text as a string in a Jinja template, on one line."""
    return json.dumps(text, ensure_ascii=False)


def write_chat_template(folder: Path, template: str) -> None:
    write_text(folder / "chat_template.jinja", template)
    (folder / "chat_template.json").unlink(missing_ok=True)  # The older form, which would win.


def write_greedy_decoding(folder: Path, tokenizer: Any, stop_tokens: Collection[int], **limits: int | None) -> None:
    """Replaces the base model's generation config, with any sampling or penalty that it had."""
    tokens = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": sorted(stop_tokens),
        "pad_token_id": tokenizer.pad_token_id,
    }
    # transformers is greedy unless it is told otherwise. vLLM goes by the temperature.
    settings = tokens | {"temperature": 0.0} | limits
    write_json(
        folder / "generation_config.json", {name: value for name, value in settings.items() if value is not None}
    )
