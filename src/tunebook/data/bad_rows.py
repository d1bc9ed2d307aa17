"""--on-bad-row: whether unusable rows stop a job, or are listed and left out."""

from tunebook.core.errors import InputError, log

LISTED_WHEN_STOPPING = 5


def stop_for_bad_rows(problems: list[str]) -> InputError:
    lines = problems[:LISTED_WHEN_STOPPING]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more bad rows")
    return InputError("\n".join([*lines, "`check` lists every bad row; --on-bad-row skip leaves them out"]))


def apply_policy(problems: list[str], on_bad_row: str) -> None:
    if problems and on_bad_row == "stop":
        raise stop_for_bad_rows(problems)
    for problem in problems if on_bad_row == "skip" else ():
        log.warning("skipped %s", problem)
