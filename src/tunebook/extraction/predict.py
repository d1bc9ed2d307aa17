"""`predict` under a schema: a JSON file for each document, and one spreadsheet."""

from collections.abc import Sequence
from pathlib import Path

from tunebook.core.errors import Incomplete, first_few, log
from tunebook.documents.markdown_files import MarkdownFiles
from tunebook.extraction.pool import Kept, Pool, keeping
from tunebook.extraction.sheet import require_room_for_sheet, write_sheet
from tunebook.hardware import ranks
from tunebook.results import PREDICTIONS_FILE
from tunebook.settings.extraction import ExtractionConfig
from tunebook.sources.models import Source


def predict_fields(pool: Pool, source: Source, config: ExtractionConfig, documents: Sequence[Path] = ()) -> None:
    """`documents` are the files and folders whose pages the records are, if they are. Every rank must call this."""
    folder, records = config.output_folder(), pool.records
    ranks.on_main(lambda: require_room_for_sheet(len(records), config))
    with keeping(pool, range(len(records)), source, config) as kept:
        files = None
        if documents and kept.journal is not None:
            files = MarkdownFiles(folder, documents, kept.journal, records, [*kept.keys.values()], as_json=True)
        for rows in kept.answer_the_rest():
            if files:
                files.write_those_with(rows)
        faults = ranks.on_main(lambda: _finish(pool, kept, files, config))
    if faults:
        raise Incomplete("\n".join(faults))


def _finish(pool: Pool, kept: Kept, files: MarkdownFiles | None, config: ExtractionConfig) -> list[str]:
    """Returns what has gone wrong."""
    assert kept.journal is not None
    folder, records, rows = config.path("save"), pool.records, dict(kept.predictions(with_page=bool(files)))
    kept.journal.write_lines(PREDICTIONS_FILE, rows.values())
    write_sheet(rows.values(), config)
    if files:
        log.info("%d JSON file(s) are in %s", files.write_those_with(range(len(records))), folder)

    faults = []
    unread = [f"{records.id(n)} has no answer; a warning above says why" for n in range(len(records)) if n not in rows]
    if (left_out := [*records.problems, *unread]) and (config.on_bad_row == "stop" or not rows or config.server):
        faults += [f"{len(left_out)} input(s) were left out:", *left_out]
    if cut := [row["id"] for row in rows.values() if row["reached_cap"]]:
        limit = f"--max-new-tokens {config.max_new_tokens}"
        faults += [f"{len(cut)} output(s) were cut off at {limit}, and have no fields. Raise that for {first_few(cut)}"]
    if invalid := [row["id"] for row in rows.values() if row["values"] is None and not row["reached_cap"]]:
        faults += [f"{len(invalid)} output(s) do not follow the schema, and have no fields: {first_few(invalid)}"]
    return faults
