"""Finds an answer in its passage, when its offset is missing or a little off."""

import re
import unicodedata
from collections.abc import Iterator

NEAR = 10  # characters

Place = tuple[str, int]  # the answer as the passage spells it, and its start


def find_places(answer: str, context: str) -> list[Place]:
    """In order. As whole words if it occurs so, since 3 does not mean the one in 1932."""

    def is_cut(edge: int) -> bool:
        pair = context[max(0, edge - 1) : edge + 1]
        # Chinese and Japanese have no case, and no spaces between words.
        return len(pair) == 2 and all(each.isdigit() or each.lower() != each.upper() for each in pair)

    places = [*_occurrences(answer, context)]
    return [(text, start) for text, start in places if not (is_cut(start) or is_cut(start + len(text)))] or places


def find_near(answer: str, context: str, offset: int) -> Place | None:
    """The nearest, also if the offset was counted in bytes, in UTF-16's units, or with other line endings."""
    offset += len(answer) - len(answer.lstrip())
    as_bytes, as_units = context.encode()[:offset], context.encode("utf-16-le")[: 2 * offset]
    meant = [
        offset,
        offset - len(as_bytes) + len(as_bytes.decode(errors="ignore")),
        offset - len(as_units) // 2 + len(as_units.decode("utf-16-le", errors="ignore")),
    ]
    if "\r\n" in context:
        meant.append(offset + context.replace("\r\n", "\n").count("\n", 0, offset))
    else:
        meant.append(offset - context.replace("\n", "\r\n").count("\r\n", 0, offset))

    def distances(place: Place) -> tuple[int, int]:
        return min(abs(place[1] - each) for each in meant), abs(place[1] - offset)

    nearest = min(_occurrences(answer, context), key=distances, default=None)
    return nearest if nearest and distances(nearest)[0] <= NEAR else None


def _occurrences(answer: str, context: str) -> Iterator[Place]:
    """As it is written; failing that, in any case, with any white space, and with accents stored either way."""
    answer, start = answer.strip(), -1
    if answer in context:
        while (start := context.find(answer, start + 1)) >= 0:
            yield answer, start
    else:
        spellings = dict.fromkeys(unicodedata.normalize(form, answer) for form in ("NFC", "NFD"))
        pattern = "|".join(r"\s+".join(map(re.escape, each.split())) for each in spellings)
        yield from ((found[0], found.start()) for found in re.finditer(pattern, context, re.IGNORECASE))
