"""From a conversation to tokens, through the checkpoint's own template, and which of them are supervised."""

from typing import Any

import jinja2

from tunebook import BadRow, InputError
from tunebook.conversations import split_reasoning
from tunebook.vlm import Conversation, TextEncoder

from .turns import Tokens, has_reasoning, row_thinks, turn_modes

ASSISTANT, USER, OBSERVATION, END_OF_TEXT = "<|assistant|>", "<|user|>", "<|observation|>", "<|endoftext|>"
# A turn has no closing token: the model stops by writing the next turn's role.
STOP_TOKENS = (USER, OBSERVATION, END_OF_TEXT)
MEDIA_TOKENS = (
    *("<|begin_of_image|>", "<|image|>", "<|end_of_image|>"),
    *("<|begin_of_video|>", "<|video|>", "<|end_of_video|>"),
)
CONTROL_TOKENS = ("[gMASK]", "<sop>", "<eop>", "<|system|>", ASSISTANT, *STOP_TOKENS, *MEDIA_TOKENS)

THINKING_PROMPT = "\n"
NO_THINKING_PROMPT = "\n<think></think>\n"


class Chat:
    def __init__(self, processor: Any, *, thinking: bool | None) -> None:
        self._processor, self._thinking = processor, thinking
        self.encoder = TextEncoder(processor.tokenizer, CONTROL_TOKENS)
        if not processor.chat_template:
            raise InputError("the processor has no chat template; see --processor-path")
        if any(len(self.encoder.encode(token)) != 1 for token in (ASSISTANT, *STOP_TOKENS)):
            raise InputError("the tokenizer lacks GLM's role tokens; see --processor-path")
        self._assistant = self.encoder.encode(ASSISTANT)[0]
        self.stop_tokens = {self.encoder.encode(token)[0] for token in STOP_TOKENS}

    def render(self, conversation: Conversation) -> str:
        """With a stop token after the last answer, or with the prompt for an answer if it has none."""
        modes = turn_modes(conversation, self._thinking)
        messages = self.encoder.shield(conversation.messages)
        messages = [*map(_for_template, messages, modes)]
        try:
            text: str = self._processor.apply_chat_template(
                messages,
                tools=self.encoder.shield(conversation.tools),
                add_generation_prompt=not conversation.has_answer,
                enable_thinking=row_thinks(conversation, self._thinking),
                tokenize=False,
            )
        except jinja2.TemplateError as error:
            raise BadRow(f"the chat template refuses it: {error}") from None
        if conversation.has_answer:
            text += OBSERVATION if messages[-1].get("tool_calls") else USER
        elif not modes[-1] and text.endswith(ASSISTANT + THINKING_PROMPT):  # The template looks only at its switch.
            text = text.removesuffix(THINKING_PROMPT) + NO_THINKING_PROMPT
        return text

    def tokenise(self, conversation: Conversation, text: str) -> Tokens:
        """`text` is the rendering, with its media expanded.

        Answers are found by their role tokens. Rendering prefixes would not do: the template removes the reasoning
        of earlier turns, so a conversation's prefix does not render to a prefix of the whole.
        """
        ids = self.encoder.encode(text)
        openings = [position + 1 for position, token in enumerate(ids) if token == self._assistant]
        modes = turn_modes(conversation, self._thinking)
        turns = [place for place, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if len(openings) != len(turns) + (not conversation.has_answer):
            raise BadRow(f"the chat template wrote {len(openings)} assistant turns for its {len(turns)} answers")

        empty_thought = self.encoder.encode(NO_THINKING_PROMPT)
        is_mode_chosen = self._thinking is not None or conversation.thinking is not None
        answers, dropped_reasoning = [], False
        for opening, place in zip(openings, turns, strict=False):
            is_empty = ids[opening : opening + len(empty_thought)] == empty_thought
            dropped = is_empty and has_reasoning(conversation.messages[place])
            # An empty thought would teach the model not to think, so it is a target only where the user asks for that.
            is_given = dropped or not modes[place] or (is_empty and not is_mode_chosen)
            given = empty_thought if is_given else self.encoder.encode(THINKING_PROMPT)
            if ids[opening : opening + len(given)] != given:
                raise BadRow("the chat template does not open its answers as GLM-4.5V's does")
            stop = next(position for position in range(opening, len(ids)) if ids[position] in self.stop_tokens)
            answers.append(range(opening + len(given), stop + 1))
            dropped_reasoning |= dropped and place not in conversation.unsupervised
        return Tokens(ids, answers, answers[-1].start if conversation.has_answer else len(ids), dropped_reasoning)


def _for_template(message: dict[str, Any], thinks: bool) -> dict[str, Any]:
    if message["role"] == "tool" and not isinstance(message["content"], str):
        # As text, since not every version of the template places the media in a tool's result.
        placed = "<|begin_of_{type}|><|{type}|><|end_of_{type}|>"
        return message | {"content": "".join(part.get("text", placed.format(**part)) for part in message["content"])}
    if message["role"] != "assistant" or thinks:
        return message
    kept = {key: value for key, value in message.items() if key != "reasoning_content"}
    return kept | {"content": split_reasoning(message["content"])[1]}
