"""SQuAD's official JSON, and files that have only its inner levels, as a row for each question."""

from collections.abc import Iterator, Mapping

from tunebook import BadRow, InputError
from tunebook.data import Row, Rows, lower_keys

# Each list, and what has it.
OWNERS = {"data": "file", "paragraphs": "article", "qas": "paragraph"}


def flattened(rows: Rows, renamed: Mapping[str, str]) -> Rows:
    """A question gets the fields of all that holds it, so that the unused ones are listed. Flat rows stay."""
    try:
        if not len(rows) or not _list_in(rows[0], renamed):
            return rows
    except BadRow:
        return rows

    def questions(row: Row, outer: Row, where: str) -> Iterator[Row | BadRow]:
        if not (key := _list_in(row, renamed)):
            yield outer | row
            return
        items, owner = row.pop(key), OWNERS[renamed.get(key, key)]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise InputError(f"{where}: {key} must be a list of objects")
        row.pop("version", None)  # the format's own
        if "id" in row:  # Only a question's names a prediction.
            row[f"{owner}_id"] = row.pop("id")
        for number, item in enumerate(items, start=1):
            yield from questions(lower_keys(item), outer | row, f"{where}, item {number} of {key}")

    def all_questions() -> Iterator[Row | BadRow]:
        for index in range(len(rows)):
            try:
                yield from questions(rows[index], {}, rows.where(index))
            except BadRow as error:
                yield BadRow(f"in {rows.where(index)}: {error}")

    found = Rows.from_values(rows.path, enumerate(all_questions(), start=1), rows.fingerprint, "question")
    found.form, found.encoding = f"{rows.form}, nested as in SQuAD", rows.encoding
    return found


def _list_in(row: Row, renamed: Mapping[str, str]) -> str | None:
    ours = {renamed.get(name, name): name for name in row}
    return None if "question" in ours else next((ours[name] for name in OWNERS if name in ours), None)
