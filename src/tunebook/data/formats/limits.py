"""How large a packed file may become. The limit grows with the file, so that an honest large one opens."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.core.errors import InputError

MIB = 2**20


@dataclass(frozen=True)
class UnpackLimit:
    ratio: int
    advice: str  # for a file that is sound all the same
    always_allowed: int = 512 * MIB

    def require(self, path: Path, unpacked_bytes: int) -> None:
        if unpacked_bytes > self.always_allowed and unpacked_bytes > self.ratio * path.stat().st_size:
            raise InputError(
                f"{path} unpacks to more than the limit, which is {self.ratio} times a file's size or "
                f"{self.always_allowed // MIB} MiB, whichever is more. If it is sound, {self.advice}"
            )


# Deflate finds only short repeats, so even rows that share a long prompt stay below its ratio.
DEFLATED = UnpackLimit(200, "unpack it yourself, and name the result")
COMPRESSED = UnpackLimit(500, DEFLATED.advice)
TABLE = UnpackLimit(500, "save it as JSON Lines")
WORKBOOK_XML = UnpackLimit(100, "save its sheets as CSV", 32 * MIB)
WORKBOOK_CELLS = UnpackLimit(500, WORKBOOK_XML.advice)
