"""Chat templates pair tools' results with their calls by order alone, while servers log them as they finish."""

from itertools import takewhile
from typing import Any

from tunebook.conversations.turns import Transcript
from tunebook.core.errors import BadRow


def put_results_in_order(transcript: Transcript) -> None:
    messages = transcript.messages
    for place, ids in transcript.call_ids.items():
        results = [*takewhile(lambda later: messages[later]["role"] == "tool", range(place + 1, len(messages)))]
        given = [transcript.answered.get(result, {}) for result in results]
        names = [call["function"]["name"] for call in messages[place]["tool_calls"]]
        calls = _calls_of([each.get("tool_call_id", each.get("call_id")) for each in given], ids, "id")
        calls = calls or _calls_of([each.get("name") for each in given], names, "name")
        if calls and len(ids) > 1:
            if lacking := sorted({*range(max(calls))} - {*calls}):
                raise BadRow(f"its call of {names[lacking[0]]} has no result, so a later result would be taken for it")
            in_order = sorted(zip(calls, results, strict=True))
            messages[place + 1 : place + 1 + len(results)] = [messages[result] for _, result in in_order]


def _calls_of(given: list[Any], known: list[Any], what: str) -> list[int]:
    """The number of each result's call. Empty if these marks do not tell."""
    marks = [*map(str, known)]
    if None in given or None in known or len({*marks}) < max(2, len(marks)):
        return []
    if unknown := [mark for mark in map(str, given) if mark not in marks]:
        if what == "name":  # It may be the tool's own, or the server's.
            return []
        raise BadRow(f"a tool's result has the id {unknown[0]:.60}, which none of the calls before it has")
    return [marks.index(str(mark)) for mark in given]
