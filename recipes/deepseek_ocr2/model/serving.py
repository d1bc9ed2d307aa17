"""Writes a run's prompt and limits into its export, so that transformers and servers answer as `predict` does."""

from pathlib import Path
from typing import Any

from tunebook.vlm import keep_markup, template_text, write_chat_template, write_greedy_decoding

from ..config import Config
from ..data import control_tokens
from ..inputs.pages import full_prompt
from .published import IMAGE_TOKEN

# The model comes without one, and `transformers serve` refuses chat requests to such a model.
CHAT_TEMPLATE = r"""
{#- The model has no roles. A text that has <image> markers places its images; otherwise they go before it. -#}
{{- bos_token -}}
{%- for message in messages -%}
    {%- set parts = [{"type": "text", "text": message.content}] if message.content is string else message.content -%}
    {%- set text = parts | selectattr("type", "eq", "text") | map(attribute="text") | join | trim -%}
    {%- set images = parts | rejectattr("type", "eq", "text") | list | length or text.count("<image>") -%}
    {%- if images and not text.replace("<image>", "").strip() -%}
        WITHOUT_PROMPT
    {%- endif -%}
    {%- if "<image>" in text -%}
        {{- text.replace("<image>\n", "<image>").replace("<image>", "<image>\n").rstrip() -}}
    {%- else -%}
        {{- "<image>\n" * images ~ text -}}
    {%- endif -%}
{%- endfor -%}
"""


def write_run_settings(folder: Path, processor: Any, config: Config) -> None:
    """`folder` has the processor's files."""
    prompt = full_prompt(config.prompt, config.prompt.count(IMAGE_TOKEN))
    without_prompt = f"{{%- set text = {template_text(prompt)} -%}}"
    if config.undecided:
        without_prompt = '{{- raise_exception("This model was tuned with several prompts. Give one.") -}}'
    write_chat_template(folder, CHAT_TEMPLATE.lstrip().replace("WITHOUT_PROMPT", without_prompt))

    tokenizer = processor.tokenizer
    limits = {"max_new_tokens": config.max_new_tokens, "no_repeat_ngram_size": config.no_repeat_ngram_size or None}
    write_greedy_decoding(folder, tokenizer, [tokenizer.eos_token_id], **limits)
    keep_markup(folder, {*control_tokens(tokenizer), tokenizer.unk_token})
