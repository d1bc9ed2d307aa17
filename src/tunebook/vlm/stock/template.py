"""From a conversation to tokens through a model's own chat template, and which of them are supervised.

An answer is what the template writes between its prompt for an answer and the stop token. Nothing else is assumed.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jinja2

from tunebook.conversations.answers import last_answer, split_reasoning
from tunebook.conversations.reading import Conversation
from tunebook.conversations.values import Message
from tunebook.core.errors import BadRow
from tunebook.vlm.inputs.tokens import BREAK, TextEncoder

# Templates write one for an answer without reasoning. As a target it would come out before every answer.
EMPTY_THOUGHT = re.compile(r"\A(\s*)<think>\s*</think>\s*")
QUESTION, ANSWER, NEXT = "Which one?", "This one.", "And then?"


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    answers: list[range]  # the supervised positions: each answer with its stop token
    prompt_length: int


def says(role: str, text: str, images: int = 0) -> Message:
    parts = [*[{"type": "image"}] * images, {"type": "text", "text": text}]
    return {"role": role, "content": parts if role == "user" else text}


class Template:
    """`end_tokens` are those at which the model's own generation stops. `image_text` is what stands for an image."""

    def __init__(self, processor: Any, end_tokens: Collection[int], image_text: str, embedded_tokens: int) -> None:
        self._processor, tokenizer = processor, processor.tokenizer
        added = {token.content: (number, token.special) for number, token in tokenizer.added_tokens_decoder.items()}
        asked = [says("user", QUESTION, images=1), says("assistant", ANSWER), says("user", NEXT)]
        written = processor.chat_template + image_text + self._render(asked, Conversation([], []))
        named = [
            tokenizer.bos_token,
            tokenizer.eos_token,
            tokenizer.pad_token,
            *processor.all_special_multimodal_tokens,
        ]
        # Any other special token is the model's markup, which answers may use.
        self.control_tokens = {*filter(None, named)} | {
            text
            for text, (number, is_special) in added.items()
            if number in end_tokens or number >= embedded_tokens or (is_special and text in written)
        }
        self.encoder = TextEncoder(tokenizer, self.control_tokens)
        self.start = ""  # a token that the tokenizer adds before the template's text

        self._ends = {text: number for text, (number, _) in added.items() if number in end_tokens}
        between = self._after_answer(asked)
        if not self._through_stop(between):
            # A template may close its turns with a token that the generation config does not name, or with none.
            closing = [text for text in self.control_tokens & added.keys() if text in between]
            own = min(closing, key=between.index, default=tokenizer.eos_token)
            if own not in added:
                raise BadRow("neither its template nor its tokenizer has a token that ends an answer")
            self._ends[own] = added[own][0]
            between = between if closing else own
        self._closing = self._through_stop(between)
        self.stop_tokens = {*end_tokens, *self._ends.values()}

    def tokenise(self, conversation: Conversation, image_texts: Sequence[str]) -> Tokens:
        """Up to its last supervised answer, or with the prompt for an answer if it has none."""
        pieces = self._pieces(conversation)
        placeholder, remaining = self._processor.image_token, iter(image_texts)
        if sum(piece.count(placeholder) for piece in pieces) != len(image_texts):
            raise BadRow("the chat template does not place all of its images")
        text, ids, ends = "", list[int](), []
        for piece in [self.start + pieces[0], *pieces[1:]]:
            piece = re.sub(re.escape(placeholder), lambda _: next(remaining), piece)
            if (longer := self.encoder.encode(text + piece))[: len(ids)] != ids:
                # A token would span the border, which none does when the model is asked.
                longer = self.encoder.encode(text + (piece := BREAK + piece))
            text, ids = text + piece, longer
            ends.append(len(ids))
        answers = [*map(range, ends[::2], ends[1::2])]
        return Tokens(ids, answers, answers[-1].start if answers else len(ids))

    def answer(self, tokens: list[int]) -> str:
        """What the model has written, without any reasoning."""
        return split_reasoning(self.encoder.decode(tokens))[1]

    def _pieces(self, conversation: Conversation) -> list[str]:
        """Context and answers in turn."""
        messages = self.encoder.shield(conversation.messages)
        if not conversation.has_answer:
            _require_shown(messages, prompt := self._render(messages, conversation, asks=True), conversation)
            return [prompt]
        messages = messages[: last_answer(conversation) + 1]
        *earlier, last = (
            place
            for place, message in enumerate(messages)
            if message["role"] == "assistant" and place not in conversation.unsupervised
        )
        prompt, written = self._turn(messages, last, conversation)
        answer = EMPTY_THOUGHT.sub(r"\1", written)
        if not (is_cut := conversation.is_cut) and not self._through_stop(answer):
            answer = answer.rstrip() + self._closing_of(messages, conversation)
        elif is_cut and self._through_stop(answer):  # To reject a stop token would teach the model not to stop.
            answer = min((answer.partition(end)[0] for end in self._ends), key=len)
        whole = prompt + answer
        _require_shown(messages, whole, conversation)
        borders = [border for place in earlier for border in self._span(messages, place, whole, conversation)]
        borders = [0, *borders, len(prompt), len(whole)]
        return [whole[start:end] for start, end in pairwise(borders)]

    def _turn(self, messages: list[Message], place: int, conversation: Conversation) -> tuple[str, str]:
        """The prompt for this answer, and what follows it while the answer is the last turn."""
        prompt = self._render(messages[:place], conversation, asks=True)
        if not (whole := self._render(messages[: place + 1], conversation)).startswith(prompt):
            raise BadRow("the chat template opens an answer in another way than it asks for one")
        return prompt, self._through_stop(whole[len(prompt) :]) or whole[len(prompt) :]

    def _span(self, messages: list[Message], place: int, whole: str, conversation: Conversation) -> tuple[int, int]:
        """Where an earlier answer is. It has a stop token only if the template writes one."""
        prompt, written = self._turn(messages, place, conversation)
        start, answer = len(prompt), EMPTY_THOUGHT.sub(r"\1", written)
        if thought := EMPTY_THOUGHT.match(whole[start:]):
            start, answer = start + thought.end(), answer.lstrip()
        if not (whole.startswith(prompt) and whole.startswith(answer.rstrip(), start)):
            raise BadRow(
                "the chat template rewrites its earlier answers, as it may to hide reasoning. Give each its own row"
            )
        end = start + len(answer.rstrip())
        closing = "" if self._through_stop(answer) else self._through_stop(whole[end:])
        return start, end + len(closing) * (closing.strip() in self._ends)

    def _closing_of(self, messages: list[Message], conversation: Conversation) -> str:
        """Some models stop by writing the next turn's role, which after a call is a tool's."""
        if not messages[-1].get("tool_calls"):
            return self._closing
        before_result = self._render([*messages, says("tool", NEXT)], conversation).rpartition(NEXT)[0]
        return (
            self._through_stop(before_result.removeprefix(self._render(messages, conversation).rstrip()))
            or self._closing
        )

    def _after_answer(self, messages: list[Message]) -> str:
        return self._render(messages, Conversation([], [])).partition(ANSWER)[2].partition(NEXT)[0]

    def _through_stop(self, text: str) -> str:
        """Up to and with its first stop token. Empty without one."""
        return text[: min((text.index(end) + len(end) for end in self._ends if end in text), default=0)]

    def _render(self, messages: list[Message], conversation: Conversation, *, asks: bool = False) -> str:
        def in_parts(message: Message) -> Message:
            is_text = isinstance(message["content"], str) and message["role"] != "tool"
            return message | {"content": [{"type": "text", "text": message["content"]}]} if is_text else message

        options: dict[str, Any] = {} if conversation.thinking is None else {"enable_thinking": conversation.thinking}
        options |= {"tools": self.encoder.shield(conversation.tools)} if conversation.tools else {}
        try:
            return str(
                self._processor.apply_chat_template([*map(in_parts, messages)], add_generation_prompt=asks, **options)
            )
        except jinja2.TemplateError as error:
            raise BadRow(f"the chat template refuses it: {error}") from None


def _require_shown(messages: list[Message], rendered: str, conversation: Conversation) -> None:
    """A template leaves out in silence what its model has no place for."""
    for what, text in _texts(messages, conversation):
        if text.strip() not in rendered and json.dumps(text, ensure_ascii=False) not in rendered:
            raise BadRow(f"this model's chat template leaves out {what}. Remove that, as --ignore-fields does a field")


def _texts(messages: list[Message], conversation: Conversation) -> Iterator[tuple[str, str]]:
    for tool in conversation.tools or ():
        yield "its tools", str(tool.get("function", tool).get("name", "") if isinstance(tool, dict) else "")
    for message in messages:
        what, content = f"a turn of the {message['role']}", message["content"]
        if message["role"] != "assistant":
            parts = [{"text": content}] if isinstance(content, str) else content
            yield from ((what, part.get("text", "")) for part in parts)
            continue
        reasoning, answer = split_reasoning(content)
        yield what, answer
        yield from (("its tool calls", call["function"]["name"]) for call in message.get("tool_calls", ()))
        if message is messages[-1]:
            yield "its reasoning", reasoning or message.get("reasoning_content", "")
