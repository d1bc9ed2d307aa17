"""How conversations and GLM's answers reach the scorers."""

from tunebook.conversations import last_answer, split_reasoning
from tunebook.data import Selection
from tunebook.scorers import Judge
from tunebook.vlm import Conversation

from ..config import Config
from .boxes import Corners, boxes_of, with_boxes_written, without_box_tokens
from .chat import Chat
from .fitting import text_tokens


def judge_of(records: Selection[Conversation], config: Config, chat: Chat) -> Judge:
    def with_calls(conversation: Conversation) -> str | None:
        if not (conversation.has_answer and conversation.messages[last_answer(conversation)].get("tool_calls")):
            return reference_of(conversation)
        tokens = text_tokens(chat, with_boxes_written(conversation))  # Only the template knows how calls are written.
        answer = tokens.answers[-1]
        return split_reasoning(chat.encoder.decode(tokens.ids[answer.start : answer.stop - 1]))[1]

    return Judge(records, config, with_calls, _split_markup, str.casefold if config.fold_case else str)


def reference_of(conversation: Conversation) -> str | None:
    if not conversation.has_answer:
        return None
    return split_reasoning(with_boxes_written(conversation).messages[last_answer(conversation)]["content"])[1]


def _split_markup(text: str) -> tuple[str, list[Corners]]:
    _, answer = split_reasoning(text)
    return without_box_tokens(answer), boxes_of(answer)
