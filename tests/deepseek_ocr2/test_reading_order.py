"""What PAGE and ALTO files say of order, direction and images is followed."""

import numpy as np
import pytest
from PIL import Image

from tests.deepseek_ocr2.test_layouts import alto, equiv, opened, page_xml, region, texts
from tests.helpers import noise
from tunebook import InputError
from tunebook.documents.formats.xml_files import read_layout

ROWS = {"one": (0, 0, 90, 12), "two": (0, 15, 100, 27), "three": (0, 30, 40, 42)}
COLUMNS = {"one": (70, 0, 90, 60), "two": (40, 0, 60, 60), "three": (10, 0, 30, 30)}
SIDE_BY_SIDE = {"one": (0, 0, 40, 12), "two": (0, 15, 40, 27), "three": (60, 0, 100, 12)}
SHUFFLED = ("two", "three", "one")


def coords(box):
    return '<Coords points="{},{} {},{}"/>'.format(*box)


def lines(boxes, order=SHUFFLED, inside="", indexed=False):
    return "".join(
        f"<TextLine {f'index={str(number)!r}' * indexed}>{coords(boxes[text])}{inside}{equiv(text)}</TextLine>"
        for number, text in enumerate(order)
    )


def place(box):
    return f'HPOS="{box[0]}" VPOS="{box[1]}" WIDTH="{box[2] - box[0]}" HEIGHT="{box[3] - box[1]}"'


def alto_block(boxes, order=SHUFFLED, attributes=""):
    own = "".join(f'<TextLine ID="{text}" {place(boxes[text])}><String CONTENT="{text}"/></TextLine>' for text in order)
    return f"<TextBlock {attributes}>{own}</TextBlock>"


def read(tmp_path, xml):
    (tmp_path / "a.xml").write_text(xml, encoding="utf-8")
    return [line.text for line in read_layout(tmp_path / "a.xml", None).lines]


TEXT = equiv("one\ntwo\nthree")
LISTED = '<ReadingOrder><OrderedGroup><RegionRefIndexed index="0" regionRef="r"/></OrderedGroup></ReadingOrder>'
IN_ORDER = {
    "places": page_xml(region("r", lines(ROWS))),
    "the region's text": page_xml(region("r", lines(SIDE_BY_SIDE) + TEXT)),
    "text and places against a stale index": page_xml(region("r", lines(ROWS, indexed=True) + TEXT)),
    "an index against places": page_xml(
        region("r", lines(dict(zip(SHUFFLED, ROWS.values(), strict=True)), ROWS, indexed=True))
    ),
    "two columns in a region": page_xml(region("r", lines(SIDE_BY_SIDE, ROWS))),
    "vertical lines": page_xml(f'<TextRegion textLineOrder="right-to-left">{lines(COLUMNS)}</TextRegion>'),
    "a turned region": page_xml(f'<TextRegion orientation="-90">{lines(COLUMNS)}</TextRegion>'),
    "upside down, by its baselines": page_xml(
        region("r", lines(dict(zip(reversed(ROWS), ROWS.values(), strict=True)), ROWS, '<Baseline points="9,0 0,0"/>'))
    ),
    "a header outside the order": page_xml(
        LISTED + "".join(region(name, lines(ROWS, [text])) for name, text in zip("rfh", SHUFFLED, strict=True))
    ),
    "ALTO's places": alto(alto_block(ROWS)),
    "ALTO's turned block": alto(alto_block(COLUMNS, attributes='ROTATION="270"')),
    "ALTO's listed lines against places": alto(
        alto_block(dict(zip(SHUFFLED, ROWS.values(), strict=True))),
        '<ReadingOrder><OrderedGroup><ElementRef REF="one two three"/></OrderedGroup></ReadingOrder>',
    ),
}


@pytest.mark.parametrize("name", IN_ORDER)
def test_lines_come_in_reading_order(tmp_path, name):
    assert read(tmp_path, IN_ORDER[name]) == ["one", "two", "three"]


@pytest.mark.parametrize("listed", [1, -1], ids=["from the left", "from the right"])
def test_words_of_a_line_from_right_to_left(tmp_path, listed):
    words = [(word, (10 * x, 0, 10 * x + 8, 9)) for x, word in enumerate(["גג", "New", "York", "בב", "12", "אא"])]
    if listed < 0:
        words = [words[number] for number in (5, 4, 3, 1, 2, 0)]
    page = "".join(f"<Word>{coords(box)}{equiv(word)}</Word>" for word, box in words)
    strings = "<SP/>".join(f'<String CONTENT="{word}" {place(box)}/>' for word, box in words)
    for xml in (page_xml(region("r", f"<TextLine>{page}</TextLine>")), alto(f"<TextLine>{strings}</TextLine>")):
        assert read(tmp_path, xml) == ["אא 12 בב New York גג"]


@pytest.mark.parametrize(("word", "sign"), [("di-", "-"), ("di", "173"), ("di", "")])
def test_a_divided_word_has_one_hyphen(tmp_path, word, sign):
    assert read(tmp_path, alto(f'<TextLine><String CONTENT="{word}"/><HYP CONTENT="{sign}"/></TextLine>')) == ["di-"]


@pytest.mark.parametrize(
    "xml",
    [
        page_xml(region("r", lines(COLUMNS))).replace("<Page ", '<Page orientation="-89.5" '),
        page_xml(f'<TextRegion orientation="180" readingOrientation="90">{lines(COLUMNS)}</TextRegion>'),
        IN_ORDER["ALTO's turned block"],
    ],
    ids=["page", "region", "ALTO"],
)
def test_text_on_its_side_is_set_upright(tmp_path, xml):
    scan = np.array(Image.open(noise(tmp_path / "a.png", 100, 60)))
    (tmp_path / "a.xml").write_text(xml)
    for layout_as, part in {"pages": scan, "lines": scan[:, 70:90]}.items():
        page = opened(tmp_path, layout_as=layout_as)[0].records[0]
        (image,) = page.load_images(144)
        assert np.array_equal(image, np.rot90(part)) and page.sizes(144) == [image.size]


@pytest.mark.parametrize(
    ("named", "others"),
    [
        ("a.nrm.png", ["a.color.png", "a.mono.png"]),
        ("a_bin.png", ["a.png"]),
        ("a.tif", ["a.jpg", "derived/b.png"]),
        ("images/a.png", ["a.png"]),
    ],
)
def test_a_page_is_one_sample_of_the_image_that_it_names(tmp_path, named, others):
    for name in (named, *others):
        noise(tmp_path / name, 100, 60)
    (tmp_path / "a.xml").write_text(page_xml('<AlternativeImage filename="derived/b.png"/>' + region("r", TEXT), named))
    records = opened(tmp_path)[0].records
    assert len(records) == 1 and records[0].images == [tmp_path / named]


def test_a_file_that_names_another_page_is_not_guessed_at(tmp_path):
    for name in "ab":
        noise(tmp_path / f"{name}.png", 100, 60)
        (tmp_path / f"{name}.xml").write_text(page_xml(region("r", TEXT), "b.png"))
    with pytest.raises(InputError, match=r"a.xml is named after a.png, but names b.png"):
        opened(tmp_path)


def test_half_a_transcription_is_not_taught_as_the_page(tmp_path):
    whole = page_xml(region("r", lines(ROWS)))
    for name, xml in {"a": whole, "b": whole.replace(equiv("two"), "").replace("a.png", "b.png")}.items():
        noise(tmp_path / f"{name}.png", 100, 60)
        (tmp_path / f"{name}.xml").write_text(xml)
    assert texts(opened(tmp_path)[0]) == ["one\ntwo\nthree"]
    assert texts(opened(tmp_path, layout_as="lines")[0]) == ["one", "two", "three", "one", "three"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "1,2,3,4,5,6,7,8,TOTAL"}, "is a list of boxes"),
        ({"train.txt": "a.png\tone", "more.txt": "a.png\tone\nb.png\ttwo"}, "more.txt: no split is named"),
        (
            {"rows.jsonl": '{"image": "a.png", "gt_parses": [{"question": "A?"}, {"question": "B?"}]}'},
            "different questions",
        ),
    ],
)
def test_labels_that_would_be_learned_wrongly_or_dropped(tmp_path, files, message):
    noise(tmp_path / "a.png", 100, 60)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        opened(tmp_path)
