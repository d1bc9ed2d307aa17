"""The `chat` verb. Rank 0 reads and prints, and every rank generates."""

import sys
from typing import Any

from tunebook.core import InputError, log, without_controls
from tunebook.core.hardware import ranks

from .config import Config
from .predictor import Predictor
from .reader import all_pages
from .turns import split_reasoning

HELP = "Type a question. /image PATH adds an image or a PDF to the next one, /clear starts anew, and /exit ends."


def run_chat(config: Config) -> None:
    if config.data_path:
        raise InputError("chat takes no --data-path; `predict` answers a file")
    for name, _ in config.undecided:
        config.default_for_row(name)  # It raises now what it would at each question.
    images, first = all_pages(config.images), config.question
    predictor, messages = Predictor(config), list[dict[str, Any]]()
    log.info(HELP)
    while (line := first or ranks.on_main(_read_line)) != "/exit":
        first, (command, _, rest) = None, line.partition(" ")
        try:
            if command == "/image":
                images += all_pages([rest.strip().strip("'\"")])  # A terminal quotes a file that is dropped on it.
            elif line == "/clear":
                messages, images = [], []
            elif command[:1] == "/" and command[1:].isalpha() and line != "/nothink":
                log.info(HELP)
            elif line:
                parts, images = [{"type": "image", "image": image} for image in images], []
                asked = [*messages, {"role": "user", "content": [*parts, {"type": "text", "text": line}]}]
                if answer := _answer(predictor, asked, config).strip():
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


def _answer(predictor: Predictor, messages: list[dict[str, Any]], config: Config) -> str:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        if ranks.is_main():
            print(without_controls(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))

    # The last character may be only a part of one so far.
    text, is_whole = predictor.stream({"messages": messages}, lambda text: show(text.rstrip("\ufffd")))
    show(text + "\n")
    if not is_whole:
        log.warning("the answer was cut at --max-new-tokens %d", config.max_new_tokens)
    return split_reasoning(text)[1]
