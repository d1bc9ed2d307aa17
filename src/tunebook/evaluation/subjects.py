"""What a prediction is about, in a form that is stored with it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tunebook.core.errors import BadRow
from tunebook.core.files import digest
from tunebook.data.finding import find_media
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.media import Media, file_of, media_digest


@dataclass(frozen=True)
class Subject:
    key: str  # the same in every run that is asked the same, with the same reference
    group: str  # its document or image. Samples that share one err together, so they are resampled together.
    files: Sequence[str] = ()  # of its images, unless the row embeds them
    question: str = ""

    @classmethod
    def of(
        cls, content: object, pictures: Sequence[Media] = (), *, question: str = "", document: str | None = None
    ) -> "Subject":
        """`content` is its reference, with anything else that makes it the sample that it is.

        `document` is the name or the text of what it belongs to, if that is more than its first image's file.
        """
        key = digest(content, [*map(media_digest, pictures)], question, not pictures and document)
        group = digest(document or (media_digest(file_of(pictures[0])) if pictures else key))
        return cls(key, group, [name for name in map(_absolute_name, pictures) if name], question)

    def title(self, own_id: str) -> str:
        name = Path(self.files[0]).name if self.files else ""
        return own_id if name in own_id else name if Path(name).stem == own_id else f"{name} (id {own_id})"

    def pictures(self) -> list[Media]:
        """Those that are still there."""
        found = []
        for name in self.files:
            with suppress(BadRow):
                found.append(find_media(name, Path()))
        return found


def _absolute_name(media: Media) -> str | None:
    if isinstance(file := file_of(media), bytes):
        return None
    return str(replace(media, file=file.absolute()) if isinstance(media, DocumentPage) else file.absolute())
