"""PAGE XML, ALTO and PaddleOCR's detection labels, as pages and as lines."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.helpers import assert_same_training, noise, read_lines, steps
from tunebook import InputError
from tunebook.documents.cuts import Cut
from tunebook.recipes.deepseek_ocr2.config import Config
from tunebook.recipes.deepseek_ocr2.data import open_splits
from tunebook.recipes.deepseek_ocr2.model.tiny import tiny_processor

# In reading order, on a picture of 100 x 60.
BOXES = {"one é": (10, 30, 90, 42), "two di-": (0, 5, 50, 20), "three": (60, 45, 100, 60)}
ONE, TWO, THREE = BOXES


def corners(text):
    left, top, right, bottom = BOXES[text]
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def equiv(text, attributes=""):
    return f"<TextEquiv {attributes}><Unicode>{text}</Unicode></TextEquiv>"


def coords(text):
    return '<Coords points="{}"/>'.format(" ".join(f"{x},{y}" for x, y in corners(text)))


def line(text, attributes="", content=None):
    return f"<TextLine {attributes}>{coords(text)}{content or equiv(text)}</TextLine>"


def region(name, content):
    return f'<TextRegion id="{name}">{content}</TextRegion>'


def page_xml(content, picture="a.png"):
    return (
        '<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15">'
        f'<Page imageFilename="{picture}" imageWidth="100" imageHeight="60">{content}</Page></PcGts>'
    )


def block(text, attributes="", scale=1, content=None):
    left, top, right, bottom = (scale * value for value in BOXES[text])
    words = content or "<SP/>".join(f'<String CONTENT="{word}"/>' for word in text.split())
    place = f'HPOS="{left}" VPOS="{top}" WIDTH="{right - left}" HEIGHT="{bottom - top}"'
    return f'<TextBlock ID="b{text[:3]}" {attributes}><TextLine ID="l{text[:3]}" {place}>{words}</TextLine></TextBlock>'


def alto(content, order="", unit="pixel", scale=1, margin=""):
    return (
        '<alto xmlns="http://www.loc.gov/standards/alto/ns-v4#">'
        f"<Description><MeasurementUnit>{unit}</MeasurementUnit></Description>{order}"
        f'<Layout><Page WIDTH="{100 * scale}" HEIGHT="{60 * scale}"><BottomMargin>{margin}</BottomMargin>'
        f"<PrintSpace>{content}</PrintSpace></Page></Layout></alto>"
    )


PLAIN = page_xml(region("r", line(ONE) + line(TWO) + line(THREE) + equiv("a stale copy")))
HYPHENATED = '<String CONTENT="two"/><String CONTENT="di" SUBS_CONTENT="divided"/><HYP CONTENT="\xad"/>'
FILES = {
    "PAGE": PLAIN,
    "PAGE with a prefix": PLAIN.replace("<", "<pc:").replace("<pc:/", "</pc:").replace("xmlns", "xmlns:pc"),
    "PAGE's groups": page_xml(
        '<ReadingOrder><OrderedGroup><RegionRefIndexed index="10" regionRef="b"/><UnorderedGroupIndexed index="9">'
        '<RegionRef regionRef="a"/></UnorderedGroupIndexed></OrderedGroup></ReadingOrder>'
        + region("unlisted", line(THREE))
        + region("outer", region("b", line(TWO)) + region("a", line(ONE)))
    ),
    "PAGE's line order, readings and words": page_xml(
        region(
            "r",
            line(THREE, 'custom="readingOrder {index:2;}"', equiv("tree", 'index="2"') + equiv(THREE, 'index="1"'))
            + line(ONE, 'custom="readingOrder {index:0;}"', f"<Word>{equiv('one')}</Word><Word>{equiv('é')}</Word>")
            + line(TWO, 'custom="readingOrder {index:1;}"'),
        )
    ),
    "PAGE's regions alone": page_xml("".join(region(text, coords(text) + equiv(text)) for text in BOXES)),
    "PAGE's table": page_xml(
        f'<TableRegion><TableCell row="0" col="0">{line(ONE)}</TableCell><TableCell row="1" col="0">{line(THREE)}'
        f'</TableCell><TableCell row="0" col="1">{line(TWO)}</TableCell></TableRegion>'
    ),
    "ALTO": alto(block(ONE) + block(TWO, content=HYPHENATED), margin=block(THREE)),
    "ALTO in tenths of a millimetre": alto("".join(block(text, scale=3) for text in BOXES), unit="mm10", scale=3),
    "ALTO's chain": alto(block(THREE) + block(TWO, 'IDNEXT="bthr"') + block(ONE, 'IDNEXT="btwo"')),
    "ALTO's ring": alto(block(ONE, 'IDNEXT="btwo"') + block(THREE, 'IDNEXT="bone"') + block(TWO, 'IDNEXT="bthr"')),
    "ALTO's groups": alto(
        block(THREE) + block(TWO) + block(ONE),
        '<ReadingOrder><OrderedGroup><ElementRef REF="bone"/><ElementRef REF="ltwo"/></OrderedGroup></ReadingOrder>',
    ),
    "PaddleOCR": "a.png\t"
    + json.dumps(
        [{"transcription": text, "points": corners(text)} for text in BOXES]
        + [{"transcription": "###", "points": corners(ONE)}]
    ),
}


def opened(path, **settings):
    return open_splits(Config(data_path=path, **settings), tiny_processor())[:2]


def texts(dataset):
    return [dataset.records[index].text for index in range(len(dataset))]


@pytest.mark.parametrize("name", FILES)
def test_pages_and_lines(tmp_path, name):
    folder = tmp_path / "scans"
    picture = np.array(Image.open(noise(folder / "a.png", 100, 60)))
    (folder / ("Label.txt" if name == "PaddleOCR" else "a.xml")).write_text(FILES[name], encoding="utf-8")
    assert texts(opened(folder)[0]) == ["one é\ntwo di-\nthree"]
    lines, _ = opened(folder, layout_as="lines")
    assert texts(lines) == [*BOXES]
    for index, (left, top, right, bottom) in enumerate(BOXES.values()):
        assert np.array_equal(lines.records[index].load_images(144)[0], picture[top:bottom, left:right])


@pytest.mark.parametrize(
    ("picture", "file", "given"),
    [
        ("a.png", "page/a.xml", ""),
        ("a.png", "page/a.xml", "page"),
        ("a.png", "page/a.xml", "page/a.xml"),
        ("images/a.png", "gt/a.xml", "images"),
        ("images/a.png", "gt/other name.xml", "gt"),
        ("images/a.png", "gt/other name.xml", ""),
    ],
)
def test_a_file_finds_its_picture(tmp_path, picture, file, given):
    noise(tmp_path / picture, 100, 60)
    (tmp_path / file).parent.mkdir()
    declared = '<?xml version="1.0" encoding="GBK"?>' + page_xml(region("r", equiv("划痕")), "C:\\scans\\a.png")
    (tmp_path / file).write_text(declared, encoding="gbk")
    page = opened(tmp_path / given)[0].records[0]
    assert (page.images, page.text) == ([tmp_path / picture], "划痕")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<!DOCTYPE PcGts [<!ENTITY x "entity">]>' + PLAIN.replace("three", "&x;"), "DOCTYPE"),
        ('<!DOCTYPE PcGts [<!ENTITY x SYSTEM "other.txt">]>' + PLAIN.replace("three", "&x;"), "DOCTYPE"),
        (PLAIN[:-5], "not well-formed"),
        ("<annotation/>", "is Pascal VOC"),
        (alto("").replace("</Page>", "</Page><Page/>"), "is ALTO for 2 pages"),
        (PLAIN.replace("10,30", "10,nan"), "coordinates"),
        (PLAIN.replace(coords(ONE), ""), "has no outline"),
        (PLAIN.replace('imageWidth="100"', 'imageWidth="50"'), "a page of 50 x 60, but its image is 100 x 60"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    noise(tmp_path / "a.png", 100, 60)
    (tmp_path / "a.xml").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        opened(tmp_path, layout_as="lines")[0].load(0, 0)


def test_a_slanted_line_loses_its_neighbours():
    page = Image.new("RGB", (40, 40), "white")
    page.putpixel((35, 2), (0, 0, 0))
    page.putpixel((20, 20), (0, 0, 0))
    cut = np.array(Cut(((0, 0), (40, 30), (40, 40), (0, 10))).apply(page))
    assert np.argwhere(cut[..., 0] == 0).tolist() == [[20, 20]]


@pytest.fixture
def book(tmp_path):
    for number in range(3):
        noise(tmp_path / f"book/{number}.png", 100, 60, number)
        (tmp_path / f"book/{number}.xml").write_text(FILES["ALTO"], encoding="utf-8")
    return tmp_path / "book"


def test_the_lines_of_a_page_stay_on_one_side(book):
    _, held_out = opened(book, layout_as="lines", val_ratio=0.3)
    assert texts(held_out) == [*BOXES] and len({held_out.records[index].images[0] for index in range(3)}) == 1


def test_lines_train_as_their_own_pictures_do(ocr, job, book, tmp_path):
    """With cached features, which must tell the lines of one picture apart, and after a page has gone."""
    (tmp_path / "cut").mkdir()
    for page in range(3):
        for number, (text, box) in enumerate(BOXES.items()):
            Image.open(book / f"{page}.png").crop(box).save(tmp_path / f"cut/{page}-{number}.png")
            (tmp_path / f"cut/{page}-{number}.txt").write_text(text, encoding="utf-8")
    flags = [*job, "--lora-rank", 2, "--train-iters", 3, "--on-bad-row", "skip"]
    ocr(flags, "--data-path", tmp_path / "cut", "--save", tmp_path / "plain")
    flags += ["--data-path", book, "--layout-as", "lines", "--cache-vision", "--save", tmp_path / "run"]
    ocr(flags, "--stop-at-step", 2)
    (book / "0.png").unlink()
    ocr(flags)
    assert_same_training(tmp_path / "run", tmp_path / "plain", tolerance=1e-5)
    assert len(steps(tmp_path / "run")) == 3

    (book / "1.xml").write_text(alto(block(ONE, content="<SP/>")), encoding="utf-8")
    ocr.may_cut_off("predict", "--load", tmp_path / "run", "--images", book / "1.png", "--save", tmp_path)
    assert [row["id"] for row in read_lines(tmp_path / "predictions.jsonl")] == [f"{book}/1.png#lone"]
