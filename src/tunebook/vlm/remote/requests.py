"""A record as the body of a request."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from tunebook.conversations.answers import last_answer
from tunebook.conversations.reading import Conversation
from tunebook.conversations.values import Message
from tunebook.core.errors import BadRow


def chat_request(messages: Sequence[Message], images: Sequence[Image.Image]) -> dict[str, Any]:
    """The images take the places of the parts that are not text. They go as PNG, so that no pixel changes."""
    parts = ({"type": "image_url", "image_url": {"url": _as_url(image)}} for image in images)

    def with_images(content: Any) -> Any:
        return content if isinstance(content, str) else [part if "text" in part else next(parts) for part in content]

    return {"messages": [message | {"content": with_images(message["content"])} for message in messages]}


def messages_asked(conversation: Conversation) -> list[Message]:
    """Those before its last answer. Raises `BadRow` for what servers take or answer each in their own way."""
    has_calls = any(message["role"] == "tool" or message.get("tool_calls") for message in conversation.messages)
    if conversation.tools or has_calls:
        raise BadRow("it has tools, which --server does not take")
    if conversation.views or any(kind != "image" for kind, _ in conversation.media):
        raise BadRow("it has a video or its own limits on an image's size, which --server does not take")
    return conversation.messages[: last_answer(conversation) if conversation.has_answer else None]


def _as_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
