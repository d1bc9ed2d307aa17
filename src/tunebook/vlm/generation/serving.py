"""Helps a recipe write how its model is run into an export's files, where transformers and servers find it."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.core.files import read_json, write_json, write_text

DEFAULTS_START, DEFAULTS_END = (
    "{#- What this model was tuned with. A request's own values win. -#}\n",
    "\n{#- End. -#}\n",
)


def edit_json(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    """Does nothing if the file is not there."""
    if path.is_file():
        change(content := read_json(path))
        write_json(path, content)


def template_text(text: str) -> str:
    """Any text as a string in a Jinja template, on one line."""
    return json.dumps(text, ensure_ascii=False)


def with_defaults(lines: Sequence[str], template: str) -> str:
    """`lines` of Jinja go before the template, and fill in what a request leaves open."""
    return DEFAULTS_START + "\n".join(lines) + DEFAULTS_END + template


def without_defaults(template: str) -> str:
    """The base model's template. tunebook applies the run's settings itself, and flags may change them."""
    return template.partition(DEFAULTS_END)[2] if template.startswith(DEFAULTS_START) else template


def default_system(system: str | None, *, is_undecided: bool) -> list[str]:
    """Such lines for the system prompt. If the training rows had several, a request must choose."""
    if not (system or is_undecided):
        return []
    content = f'[{{"type": "text", "text": {template_text(system or "")}}}]'
    line = f'{{%- set messages = [{{"role": "system", "content": {content}}}] + messages | list -%}}'
    if is_undecided:
        line = '{{- raise_exception("This model was tuned with several system prompts. Give one.") -}}'
    return ['{%- if "system" not in messages | map(attribute="role") | list -%}', line, "{%- endif -%}"]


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


def keep_markup(folder: Path, control: Collection[str]) -> None:
    """Servers leave special tokens out of their answers, so only the `control` tokens stay special, and no <td>."""
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        edit_json(folder / name, partial(_keep_markup, control))


def _keep_markup(control: Collection[str], settings: dict[str, Any]) -> None:
    for token in [*settings.get("added_tokens", ()), *settings.get("added_tokens_decoder", {}).values()]:
        token["special"] = token.get("special", False) and token["content"] in control
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(tokens := settings.get(key), list):
            settings[key] = [each for each in tokens if (each if isinstance(each, str) else each["content"]) in control]
