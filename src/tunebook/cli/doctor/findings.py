"""What `doctor` has found. It is on disk after each line, since a failing rank ends the job at once."""

from pathlib import Path

from tunebook.console import printable
from tunebook.core.errors import log
from tunebook.core.files import write_text
from tunebook.hardware import ranks

FILE = "doctor.txt"
RESULT = "result"


class Findings:
    """Every rank must add the same."""

    def __init__(self, folder: Path) -> None:
        self.failed: list[str] = []
        self._path, self._text = folder / FILE, ""

    def add(self, name: str, text: str, *, passed: bool = True, shown: bool = True) -> None:
        line = f"{name:<16} {'' if passed else 'FAILED: '}{text}"
        self.failed += [name] * (not passed)
        self._text += printable(line) + "\n"
        if shown:
            log.info("%s", line)
        if ranks.is_main():
            write_text(self._path, self._text)


def is_cut_short(folder: Path) -> bool:
    return (folder / FILE).is_file() and f"\n{RESULT} " not in (folder / FILE).read_text(encoding="utf-8")


def show(folder: Path) -> None:
    text = (folder / FILE).read_text(encoding="utf-8")
    log.info("\nFor a bug report, paste this. It is also in %s.\n```\n%s```", folder / FILE, text)
