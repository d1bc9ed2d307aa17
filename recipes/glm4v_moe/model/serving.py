"""Writes a run's prompt and limits into its export, so that transformers and servers answer as `predict` does."""

from pathlib import Path
from typing import Any

from tunebook.vlm import edit_json, template_text, write_chat_template, write_greedy_decoding

from ..config import Config
from ..inputs.chat import ASSISTANT, STOP_TOKENS, Chat
from ..inputs.media import MediaEncoder

DEFAULTS_START, DEFAULTS_END = (
    "{#- What this model was tuned with. A request's own values win. -#}\n",
    "\n{#- End. -#}\n",
)


def write_run_settings(folder: Path, processor: Any, config: Config) -> None:
    """`folder` has the processor's files."""
    write_chat_template(folder, DEFAULTS_START + "\n".join(_defaults(config)) + DEFAULTS_END + processor.chat_template)
    stop_tokens = Chat(processor, thinking=config.thinking).stop_tokens
    write_greedy_decoding(folder, processor.tokenizer, stop_tokens, max_new_tokens=config.max_new_tokens)
    _write_limits(folder, MediaEncoder(processor, config), config)
    edit_json(folder / "tokenizer_config.json", _set_reasoning_apart)


def without_defaults(template: str) -> str:
    """The base model's template. tunebook applies the run's settings itself, and flags may change them."""
    return template.partition(DEFAULTS_END)[2] if template.startswith(DEFAULTS_START) else template


def _defaults(config: Config) -> list[str]:
    """Lines to go before the template. Where the training rows differed, a request must choose, as `predict` must."""
    undecided = dict(config.undecided)
    thinking = f"{{%- set enable_thinking = {str(config.thinking is not False).lower()} -%}}"
    if "thinking" in undecided:
        thinking = '{{- raise_exception("This model was tuned with and without thinking. Give enable_thinking.") -}}'
    lines = ["{%- if enable_thinking is not defined -%}", thinking, "{%- endif -%}"]
    if not (config.system or "system" in undecided):
        return lines
    content = f'[{{"type": "text", "text": {template_text(config.system or "")}}}]'
    system = f'{{%- set messages = [{{"role": "system", "content": {content}}}] + messages | list -%}}'
    if "system" in undecided:
        system = '{{- raise_exception("This model was tuned with several system prompts. Give one.") -}}'
    return [*lines, '{%- if "system" not in messages | map(attribute="role") | list -%}', system, "{%- endif -%}"]


def _write_limits(folder: Path, media: MediaEncoder, config: Config) -> None:
    """A processor's settings are in one file or in one for each kind of media."""
    frames = config.video_max_frames
    images = {"size": media.image_limits}
    # It bounds all frames together, and spreads those of `max_duration` seconds over a longer video.
    videos = {
        "size": media.video_limits(),
        "fps": config.video_fps,
        "max_duration": int(frames / config.video_fps) or 1,
    }
    edit_json(folder / "preprocessor_config.json", lambda own: own.update(images))
    edit_json(folder / "video_preprocessor_config.json", lambda own: own.update(videos))
    edit_json(folder / "processor_config.json", lambda own: own.get("image_processor", {}).update(images))
    edit_json(folder / "processor_config.json", lambda own: own.get("video_processor", {}).update(videos))


def _set_reasoning_apart(tokenizer_settings: dict[str, Any]) -> None:
    """As `split_reasoning` does: the answer is what follows the last </think>, or all of it if there is none."""
    reasoning = {"open_pattern": r"\A\s*<think>(?=.*?</think>)", "close": "</think>"}
    fields = {"reasoning_content": reasoning, "content": {"close": ["</think>", *STOP_TOKENS]}}
    template = {"defaults": {"role": "assistant"}, "start_anchor": ASSISTANT, "fields": fields}
    tokenizer_settings["response_template"] = tokenizer_settings.get("response_template") or template
