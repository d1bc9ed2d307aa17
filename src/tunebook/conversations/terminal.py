"""A chat in the terminal. Rank 0 reads and prints, and every rank generates."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from tunebook.console import without_controls
from tunebook.conversations.answers import is_still_thinking, split_reasoning
from tunebook.conversations.asking import all_pages
from tunebook.core.errors import InputError, log
from tunebook.data.rows import Row
from tunebook.hardware import ranks

HELP = "Type a question. /image PATH adds an image or a PDF to the next one, /clear starts anew, and /exit ends."


# Given a row and a function that shows the text so far, it returns the text and whether that is whole.
Stream = Callable[[Row, Callable[[str], None]], tuple[str, bool]]


def chat_in_terminal(stream: Stream, first: str | None, images: list[Any], switches: Collection[str] = ()) -> None:
    """`images` go with the `first` question. `switches` look like commands, but are for the model."""
    messages: list[dict[str, Any]] = []
    log.info(HELP)
    while (line := first or ranks.on_main(_read_line)) != "/exit":
        first, (command, _, rest) = None, line.partition(" ")
        try:
            if command == "/image":
                images += all_pages([rest.strip().strip("'\"")])  # A terminal quotes a file that is dropped on it.
            elif line == "/clear":
                messages, images = [], []
            elif command[:1] == "/" and command[1:].isalpha() and line not in switches:
                log.info(HELP)
            elif line:
                parts, images = [{"type": "image", "image": image} for image in images], []
                asked = [*messages, {"role": "user", "content": [*parts, {"type": "text", "text": line}]}]
                if answer := _answer(stream, asked).strip():
                    messages = [*asked, {"role": "assistant", "content": answer}]
                else:
                    log.warning("the model gave no answer, so this question is not kept in the conversation")
        except InputError as error:
            log.warning("%s", error)


def _read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def _answer(stream: Stream, messages: list[dict[str, Any]]) -> str:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        if ranks.is_main():
            print(without_controls(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    # The last character may be only a part of one so far.
    text, is_whole = stream({"messages": messages}, lambda text: show(text.rstrip("\ufffd")))
    show(text + "\n")
    if not is_whole:
        log.warning("the answer was cut at --max-new-tokens")
    return "" if is_still_thinking(text) else split_reasoning(text)[1]
