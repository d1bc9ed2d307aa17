"""Opens an XML file as a page's layout. Nothing in it is expanded or fetched."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder

from lxml import etree

from tunebook.core.errors import BadRow
from tunebook.data.formats.text import ADVICE
from tunebook.documents.formats.alto import read_alto
from tunebook.documents.formats.page_xml import read_page_xml
from tunebook.documents.layout import Layout

# A newspaper's page with the outline of every glyph has a fifth of these.
MOST_BYTES, MOST_ELEMENTS, MOST_LEVELS = 128 * 2**20, 1_000_000, 64
READERS = {"PcGts": read_page_xml, "alto": read_alto}
OTHER_KINDS = {
    "mets": "a METS list of files. Name the folder that holds its PAGE or ALTO files",
    "annotation": "Pascal VOC, which holds boxes and no transcription",
    "document": "ABBYY's XML. Export it as ALTO or as text",
    "TEI": "TEI. Export it as PAGE XML, ALTO or text",
    "html": "XHTML or hOCR. Convert it to ALTO or text",
}


def read_layout(path: Path, encoding: str | None) -> Layout:
    """Raises `BadRow`. Without --encoding, the file's declaration names its own."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise BadRow(f"is larger than the limit of {MOST_BYTES // 2**20} MiB for a page")
        parser = etree.XMLParser(target=_Builder(), encoding=encoding, resolve_entities=False, no_network=True)
        root = etree.fromstring(path.read_bytes().lstrip(), parser)
        if root.tag not in READERS:
            other = f"XML of the kind <{root.tag}>. Convert it to PAGE XML, ALTO or text"
            raise BadRow(f"is {OTHER_KINDS.get(root.tag, other)}")
        return READERS[root.tag](root)
    except BadRow as reason:
        raise BadRow(f"{path} {reason}") from None
    except (OSError, LookupError) as error:
        raise BadRow(f"{path} cannot be read: {error}") from None
    except etree.XMLSyntaxError as error:
        advice = f". {ADVICE}" * bool(re.search("encoding|UTF-8", error.msg))
        raise BadRow(f"{path} is not well-formed XML ({error.msg}){advice}") from None
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{path} does not follow its schema: {error}") from None


class _Builder:
    """Each version of a schema has a namespace of its own, so tags lose theirs."""

    def __init__(self) -> None:
        self._tree = TreeBuilder()
        self.data, self._elements, self._level = self._tree.data, 0, 0

    def doctype(self, *_: object) -> NoReturn:
        raise BadRow("has a DOCTYPE, whose entities are never expanded or fetched. PAGE and ALTO need none: remove it")

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._elements, self._level = self._elements + 1, self._level + 1
        if self._elements > MOST_ELEMENTS or self._level > MOST_LEVELS:
            raise BadRow(f"has more than the limit of {MOST_ELEMENTS:,} elements or {MOST_LEVELS} levels for a page")
        self._tree.start(tag.rpartition("}")[2], dict(attributes))

    def end(self, tag: str) -> None:
        self._level -= 1
        self._tree.end(tag.rpartition("}")[2])

    def close(self) -> Element:
        return self._tree.close()
