"""The model's grounding markup, `<|ref|>label<|/ref|><|det|>[[x1, y1, x2, y2], ...]<|/det|>`, as text and boxes."""

import re
from typing import Any

CATEGORIES = {"title", "sub_title", "text", "equation", "image", "image_caption", "figure_title"}
CATEGORIES |= {"table", "table_caption", "table_footnote"}

# Any tag may be missing. Coordinates without their closing tag end with the line, since text may start with a number.
TAG = r"<\|/?(?:ref|det)\|>"
MARK = re.compile(
    rf"(?={TAG})(?:<\|ref\|>((?:(?!{TAG}).)*))?(?:<\|/ref\|>)?"
    r"(?:\s*<\|det\|>([\d\s,.\[\]-]*(?=<\|/det\|>)|(?: ?\[[\d ,.\[-]*\]*,?)*))?(?:<\|/det\|>)?",
    re.DOTALL,
)
BOX = re.compile(r"\[" + ",".join([r"\s*(\d{1,4})\s*"] * 4) + r"\]")


def split_layout(text: str) -> tuple[str, list[dict[str, Any]]]:
    """The page without its markup, and a `label`, `box` and `text` for each box. Coordinates run from 0 to 999.

    A ref holds either the label of the block after it or, as after `<|grounding|>OCR this image.`, a line that the
    model has read. Such a line stays in the page, and its label is "text".
    """
    page, *parts = MARK.split(text)
    if not parts:
        return text, []
    refs, dets, blocks = ([part or "" for part in parts[start::3]] for start in range(3))
    boxes = []
    for ref, det, block, is_label in zip(refs, dets, blocks, _find_labels(refs, blocks), strict=True):
        label, content = (ref.strip(), block) if is_label else ("text", ref or block)
        boxes += [{"label": label, "box": list(map(int, box)), "text": content.strip()} for box in BOX.findall(det)]
        if ref and not is_label:
            page += ref + (block or ("" if ref.endswith("\n") else "\n"))
        elif page and not page.endswith("\n"):
            page += block
        else:
            page += re.sub(r"\A\s*\n", "", block)
    return page.strip(), boxes


def _find_labels(refs: list[str], blocks: list[str]) -> list[bool]:
    """The page decides as a whole, because a line that was read may be the word "table"."""
    marks = [(ref.strip(), block) for ref, block in zip(refs, blocks, strict=True)]
    # A fine-tuned model may have labels of its own: one word, with its block on the next line.
    labels = [
        ref in CATEGORIES or bool(re.fullmatch(r"[A-Za-z][\w-]*", ref) and re.match(r" *\r?\n\s*\S", block))
        for ref, block in marks
    ]
    if 2 * sum(labels) <= len(marks) and not any(ref in CATEGORIES and block.strip() for ref, block in marks):
        return [False] * len(marks)
    ref, block = marks[-1]
    labels[-1] |= bool(ref) and not block and any(name.startswith(ref) for name in CATEGORIES)  # cut off in a label
    return labels
