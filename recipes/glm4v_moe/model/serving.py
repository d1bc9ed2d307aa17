"""Writes a run's prompt and limits into its export, so that transformers and servers answer as `predict` does."""

from pathlib import Path
from typing import Any

from tunebook.vlm import (
    default_system,
    edit_json,
    with_defaults,
    write_chat_template,
    write_greedy_decoding,
)

from ..config import Config
from ..inputs.chat import ASSISTANT, STOP_TOKENS, Chat
from ..inputs.media import MediaEncoder


def write_run_settings(folder: Path, processor: Any, config: Config) -> None:
    """`folder` has the processor's files."""
    write_chat_template(folder, with_defaults(_defaults(config), processor.chat_template))
    stop_tokens = Chat(processor, thinking=config.thinking).stop_tokens
    write_greedy_decoding(folder, processor.tokenizer, stop_tokens, max_new_tokens=config.max_new_tokens)
    _write_limits(folder, MediaEncoder(processor, config), config)
    edit_json(folder / "tokenizer_config.json", _set_reasoning_apart)


def _defaults(config: Config) -> list[str]:
    """Lines to go before the template. Where the training rows differed, a request must choose, as `predict` must."""
    undecided = dict(config.undecided)
    thinking = f"{{%- set enable_thinking = {str(config.thinking is not False).lower()} -%}}"
    if "thinking" in undecided:
        thinking = '{{- raise_exception("This model was tuned with and without thinking. Give enable_thinking.") -}}'
    lines = ["{%- if enable_thinking is not defined -%}", thinking, "{%- endif -%}"]
    return [*lines, *default_system(config.system, is_undecided="system" in undecided)]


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
