"""DocTags, the markup of Docling's models, as Markdown and boxes."""

import importlib.util
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from tunebook.core.errors import InputError

SIGNS = re.compile(r"<doctag>|<loc_\d+>|<otsl>")
# An element that the cap has cut off runs to the end.
ELEMENT = re.compile(r"<(?!loc_|page_break)([a-z][a-z_\d]*)>(.*?)(?:</\1>|\Z)", re.DOTALL)
BOX, TAG = re.compile(r"<loc_(\d+)>" * 4), re.compile(r"</?[a-z][a-z_\d]*>")
NESTED = re.compile(r"<(list_item|caption|footnote)>(<loc_.*?)(?:</\1>|\Z)", re.DOTALL)
NUMBERED = r"(?:loc|section_header_level|key|value|link)_\d+"
LESS_THAN = "\ufdd0"  # a noncharacter, which stands in for the sign in a page's own text
SCALE = 1000 / 500  # Its boxes run to 500, and tunebook's to 1,000.


def require_docling() -> None:
    if not importlib.util.find_spec("docling_core"):
        raise InputError("this model writes DocTags, which need a package to become Markdown: pip install docling-core")


def split_doctags(text: str) -> tuple[str, list[dict[str, Any]]]:
    """The page as Markdown, and a `label`, `box` and `text` for each box. Any other text stays as it is."""
    if not SIGNS.search(text):
        return text, []
    require_docling()
    blocks, boxes = [], []
    for label, content in _elements(re.sub("</?doctag>", "", _opening_no_tag().sub(LESS_THAN, text))):
        blocks.append(markdown := _markdown(label, content).replace(LESS_THAN, "<"))
        inner = [(name, own, _bare(own).replace(LESS_THAN, "<")) for name, own in NESTED.findall(content)]
        for name, own, said in [(label, content, markdown), *inner]:
            if box := BOX.match(own.lstrip()):
                boxes.append({"label": name, "box": [round(SCALE * int(each)) for each in box.groups()], "text": said})
    return "\n\n".join(filter(None, blocks)), boxes


@cache
def _opening_no_tag() -> re.Pattern[str]:
    """docling-core would drop whatever stands in angle brackets, such as an address."""
    from docling_core.types.doc.tokens import DocumentToken

    names = {re.escape(token.strip("</>")) for token in DocumentToken.get_special_tokens()}
    return re.compile(f"<(?!/?(?:{'|'.join([NUMBERED, *sorted(names)])})>)")


def _bare(content: str) -> str:
    return " ".join(TAG.sub(" ", content).split())


def _elements(text: str) -> Iterator[tuple[str, str]]:
    """docling-core would drop text that is in no element, and an element without its end."""
    loose, *parts = ELEMENT.split(text)
    yield "text", loose
    for label, content, loose in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        yield label, content
        yield "text", loose


def _markdown(label: str, content: str) -> str:
    from docling_core.types.doc import ContentLayer, DoclingDocument
    from docling_core.types.doc.document import DocTagsDocument

    if not (bare := _bare(content)) and label != "picture":
        return ""
    ending = "<nl>" * (label == "otsl" and "<nl>" not in content.rpartition("cel>")[2].rpartition("hed>")[2])
    tags = DocTagsDocument.from_doctags_and_image_pairs([f"<{label}>{content}{ending}</{label}>"], None)
    try:
        page = DoclingDocument.load_from_doctags(tags)
        markdown = page.export_to_markdown(
            escape_html=False, escape_underscores=False, included_content_layers={*ContentLayer}
        )
    except (ValueError, IndexError, KeyError):  # A model may write anything.
        markdown = ""
    return markdown.strip() or bare
