"""A row's images and videos: where each goes, and which file it is."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunebook.conversations.options import Settings, View, take_settings
from tunebook.conversations.values import Message, as_list, from_json, take_filled
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields
from tunebook.data.finding import find_media, with_page
from tunebook.data.media import Media, is_image, is_stray

KINDS = ("image", "video")
MARKER = re.compile(r"<(image|video)>")
MEDIA_NAME = re.compile(r"\.(?:mp4|m4v|mov|avi|mkv|webm|mpe?g|gif|png|jpe?g|webp|tiff?|bmp|heic|pdf)\b", re.IGNORECASE)
LOOKALIKE = re.compile(r"<\|?(?:image|video|img)[\w |]{0,12}>", re.IGNORECASE)


def take_listed(fields: Fields, kind: str) -> list[Any]:
    value = fields.take(f"{kind}s", kind)
    if isinstance(value, str) and value.startswith('["'):  # a list in a table's cell
        value = from_json(value, f"{kind}s")
    values = as_list(value)
    return [values] if kind == "video" and len(values) > 1 and all(map(_is_still, values)) else values


def _is_still(value: Any) -> bool:
    return isinstance(value, str) and is_image(Path(value)) and not value.lower().endswith(".gif")


def media_part(kind: str, fields: Fields) -> Message:
    """Of a content part, or of an object in `images` or `videos`. `resolve` takes out all but its type."""
    sources = take_filled(fields, "bytes", kind, f"{kind}_url", "url", "path", "value", "frames")
    part: Message = {"type": kind}
    for name, source in list(sources.items())[:1]:
        part = media_part(kind, fields.inner(source, name)) if isinstance(source, dict) else part | {"source": source}
    if fields:
        settings = take_settings(fields) | ({"low_detail": True} if fields.take("detail") == "low" else {})
        part["settings"] = settings | part.get("settings", {})
        part |= {name: fields.pop(name) for name in ("index", "page") if name in fields}
    return part


def split_at_markers(text: str) -> list[Message]:
    pieces = enumerate(MARKER.split(text))
    return [{"type": piece} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]


def media_parts(messages: list[Message]) -> list[Message]:
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part for content in contents for part in content if part["type"] != "text"]


def keep_as_text(row: Fields, messages: list[Message], kinds: set[str]) -> None:
    """A row without such files may speak of the HTML tag. A marker whose file is missing stays a marker."""
    if not kinds or any(MEDIA_NAME.search(str(value)[-300:]) for value in row.values()):
        return
    for content in (message["content"] for message in messages if isinstance(message["content"], list)):
        text = "".join(part.get("text", f"<{part['type']}>") for part in content)
        for kind in kinds:
            is_named = re.search(rf"</{kind}>|`<{kind}>`|<{kind}> (?:tag|element)|(?:tag|element) <{kind}>", text, re.I)
            is_in_sentence = kind == "video" and len(re.findall(rf"\w <{kind}> ?[\w,.?]", text)) == text.count(
                f"<{kind}>"
            )
            if is_named or is_in_sentence:
                content[:] = [
                    {"type": "text", "text": f"<{kind}>"} if part["type"] == kind else part for part in content
                ]
                row.notes += [f"have <{kind}> in a question and no {kind}, so it stays text"] * (f"<{kind}>" in text)


def mark_first_question(row: Fields, messages: list[Message], kinds: list[str]) -> None:
    """For a row whose questions have no marker."""
    if any(message["role"] == "tool" and MARKER.search(message["content"]) for message in messages):
        return
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if len(questions) > 1:
        row.notes.append("have no marker for their images, which go before the first question")
    if lookalike := LOOKALIKE.search(str(messages)):
        row.notes.append(f"have {lookalike[0]}, which stays text. A marker is <image> or <video>, in a question")
    questions[0][:0] = [{"type": kind} for kind in kinds]


def place_listed(row: Fields, messages: list[Message], kind: str, values: list[Any]) -> None:
    """Gives each marker of this kind its entry in the row's list."""
    parts = [part for part in media_parts(messages) if part["type"] == kind]
    markers = [part for part in parts if "source" not in part]
    if values and not markers and len(parts) == len(values):
        _require_the_same(row, parts, values)
        markers = parts
    elif len(markers) < len(values):
        # Only now, since a tool's text may hold such a tag by chance.
        for message in messages:
            if message["role"] == "tool" and isinstance(text := message["content"], str) and f"<{kind}>" in text:
                message["content"] = split_at_markers(text)
        markers = [part for part in media_parts(messages) if part["type"] == kind and "source" not in part]

    if markers and all("index" in marker for marker in markers):
        indices = [marker["index"] for marker in markers]
        if not all(isinstance(index, int) for index in indices) or set(indices) != set(range(len(values))):
            raise BadRow(f"its {kind} parts have the indices {indices}, but it lists {len(values)} {kind}(s)")
        values = [values[index] for index in indices]
    if len(markers) != len(values):
        raise BadRow(f"it has {len(markers)} <{kind}> marker(s) in its user turns but {len(values)} {kind}(s)")
    for marker, value in zip(markers, values, strict=True):
        attach(row, marker, value)


def attach(row: Fields, marker: Message, value: Any) -> Message:
    if isinstance(value, dict):
        entry = media_part(marker["type"], row.inner(value, f"{marker['type']}s"))
        marker["settings"], value = entry.get("settings", {}) | marker.get("settings", {}), entry.get("source")
        marker |= {"page": entry["page"]} if "page" in entry else {}
    marker["source"] = value
    return marker


def _require_the_same(row: Fields, parts: list[Message], values: list[Any]) -> None:
    """A row may name each file twice. One that it embeds stands for the path that it came from."""
    for part, value in zip(parts, values, strict=True):
        kind, source = part["type"], part["source"]
        is_path = isinstance(source, str) and isinstance(value, str)
        if is_path and source != value and find_media(source, row.folder, kind) != find_media(value, row.folder, kind):
            raise BadRow(
                f"a content part names the {kind} {source:.80}, but its {kind}s have {value:.80} in that place"
            )


def resolve(part: Message, folder: Path, of_row: Settings) -> tuple[Media, View | None]:
    """A video that is made of images has the first of them as its file."""
    kind, source, settings = part["type"], part.pop("source"), of_row | part.pop("settings", {})
    page = part.pop("page", None)
    part.pop("index", None)
    frames = _frames(source, folder) if kind == "video" else ()
    media = frames[0] if frames else with_page(find_media(source, folder, kind), page)
    if not (settings or frames):
        return media, None
    if kind == "image":
        settings = {name: settings[name] for name in ("min_pixels", "max_pixels", "low_detail") if name in settings}
    view = View(frames=frames, **settings)
    if view.end is not None and view.end <= view.start:
        raise BadRow(f"its clip ends at {view.end:g} s, which is not after its start at {view.start:g} s")
    return media, view if view != View() else None


def _frames(source: Any, folder: Path) -> tuple[Media, ...]:
    if isinstance(source, list):
        return tuple(find_media(frame, folder) for frame in source)
    with suppress(OSError, RuntimeError):  # `find_media` says what is wrong with such a path.
        if isinstance(source, str) and (path := folder / Path(source.strip().replace("\\", "/")).expanduser()).is_dir():
            files = sorted((file for file in path.iterdir() if is_image(file) and not is_stray(file)), key=_by_number)
            if not files:
                raise BadRow(f"the video {path} is a folder without images")
            # Through `find_media`, so that a cached check notices a change to a frame.
            return tuple(find_media(file.name, path) for file in files)
    return ()


def _by_number(path: Path) -> list[int | str]:
    """2.png comes before 10.png."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", path.name))]
