"""Grounding markup to Markdown and boxes."""

import re

import pytest

from tunebook.recipes.deepseek_ocr2.model.markup import split_layout

BOX = [1, 20, 300, 999]


def mark(ref, det=f"[{BOX}]"):
    return f"<|ref|>{ref}<|/ref|><|det|>{det}<|/det|>"


def labelled(text):
    page, boxes = split_layout(text)
    return page, [(box["label"], box["text"]) for box in boxes]


PAGE = (
    f"{mark('title')}\n# Menu\n\n{mark('image')}\n{mark('image_caption')}\nA cup\n\n"
    f"{mark('table')}\n\n<table><tr><td>3</td></tr></table>\n\n{mark('text')}\n1. Tea\n\n   Hot"
)


@pytest.mark.parametrize("text", ["", " a | b <c>\n\n\n[[1, 2, 3, 4]]\n"])
def test_text_without_markup_is_unchanged(text):
    assert split_layout(text) == (text, [])


def test_a_page_of_blocks():
    table = "<table><tr><td>3</td></tr></table>"
    assert labelled(PAGE) == (
        f"# Menu\n\nA cup\n\n{table}\n\n1. Tea\n\n   Hot",
        [
            ("title", "# Menu"),
            ("image", ""),
            ("image_caption", "A cup"),
            ("table", table),
            ("text", "1. Tea\n\n   Hot"),
        ],
    )
    assert labelled(mark("image")) == ("", [("image", "")])


def test_each_box_of_a_mark_has_its_text():
    boxes = [{"label": "text", "box": box, "text": "Tea"} for box in (BOX, [5, 6, 7, 8])]
    assert split_layout(mark("text", f"[{BOX}, [5,6,7,8]]") + "\nTea") == ("Tea", boxes)


@pytest.mark.parametrize("between", ["\n", ""])
@pytest.mark.parametrize("lines", [["Total: 7"], ["table", "Total"], ["a < b", "image", "更懂你"]])
def test_lines_read_into_the_refs_stay(lines, between):
    assert labelled(between.join(map(mark, lines))) == ("\n".join(lines), [("text", line) for line in lines])


def test_a_ref_inside_a_sentence_stays():
    assert labelled(f"The {mark('teacher')} is here.") == ("The teacher is here.", [("text", "teacher")])


def test_labels_of_ones_own():
    assert labelled(f"{mark('Shop-name')}\nAda's\n\n{mark('total')}\n7") == (
        "Ada's\n\n7",
        [("Shop-name", "Ada's"), ("total", "7")],
    )


def test_a_page_cut_off_anywhere_keeps_its_text_and_shows_no_markup():
    whole, boxes = split_layout(PAGE)
    tokens = re.findall(r"<\|.*?\|>|.", PAGE, re.DOTALL)  # each tag is one token
    pages = [split_layout("".join(tokens[:n])) for n in range(tokens.index("#"), len(tokens))]
    assert all(whole.startswith(page) for page, _ in pages)
    assert [len(page) for page, _ in pages] == sorted(len(page) for page, _ in pages)
    assert all(box["box"] == BOX for _, found in pages for box in found)
    assert len(pages[-1][1]) == len(boxes)


@pytest.mark.parametrize(
    ("text", "page", "boxes"),
    [
        (mark("text", "[[1, 2, 3]]") + "\nTea", "Tea", 0),
        (mark("text", f"[[1, 2, 3, {'9' * 5000}]]") + "\nTea", "Tea", 0),
        (mark("text", "exit()") + "\nTea", "exit()\nTea", 0),
        (f"<|ref|>text<|/ref|><|det|>[{BOX}]\n1. Tea", "1. Tea", 1),
        ("<|ref|>text<|/ref|>\nTea", "Tea", 0),
        (f"<|ref|>text<|det|>[{BOX}]<|/det|>\nTea", "Tea", 1),
        (f"<|/ref|><|det|>[{BOX}]<|/det|>\n{mark('Tea')}", "Tea", 2),
        (f"<|ref|>Tea\n\nCake\n\n{mark('text')}\nMilk", "Tea\n\nCake\n\nMilk", 1),
        (f"{mark('Tea')}\n<|ref|>tab", "Tea\ntab", 1),
        ("<|ref|>" * 5000 + "Tea<|det|>" + "[" * 5000, "Tea", 0),
    ],
    ids=range(10),
)
def test_malformed_markup(text, page, boxes):
    found = split_layout(text)
    assert (found[0], len(found[1])) == (page, boxes)
