"""A PDF's page is drawn as a viewer shows it, or is a bad row."""

import multiprocessing

import numpy as np
import pytest

from tests.documents import write_plain_pdf
from tunebook import BadRow
from tunebook.data import image_size, load_image
from tunebook.data.formats import pdf_process
from tunebook.data.formats.pdf_tiff import check_pdf_page

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica{}>>"
SONG = (
    "<</Type/Font/Subtype/Type0/BaseFont/STSong-Light/Encoding/{}/DescendantFonts[<</Type/Font/Subtype/CIDFontType0"
    "/BaseFont/STSong-Light/CIDSystemInfo<</Registry(Adobe)/Ordering({})/Supplement 0>>"
    "/FontDescriptor<</Type/FontDescriptor/FontName/STSong-Light/Flags 6>>>>]>>"
)
CHINESE = SONG.format("UniGB-UCS2-H", "GB1")
THAI = HELVETICA.format("/Encoding<</Differences[65/uni0E01]>>")


def stream(content, entries=""):
    return f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream"


def with_text(path, font, shown):
    page = "/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>"
    return write_plain_pdf(path, page=page, objects=[stream(f"BT/F 40 Tf 10 40 Td {shown}Tj ET"), font])


def with_annotation(path, entries, *objects):
    return write_plain_pdf(path, page="/Annots[4 0 R]", objects=[f"<</Rect[10 10 190 90]{entries}>>", *objects])


def ink(path):
    return int((np.asarray(load_image(path, dpi=72).convert("L")) < 100).sum())


@pytest.mark.parametrize("font", [CHINESE, SONG.format("UniGB-UCS2-V", "GB1")], ids=["across", "down"])
def test_chinese_is_drawn_or_its_font_is_named(tmp_path, font):
    """Which of the two depends on the host's fonts."""
    try:
        assert ink(with_text(tmp_path / "a.pdf", font, "<5408>")) > 50
    except BadRow as error:
        assert all(each in str(error) for each in ("STSong-Light", "合", "fonts-noto-cjk"))


@pytest.mark.parametrize(
    ("font", "shown"),
    [
        (THAI, "(xA)"),
        (SONG.format("Identity-H", "Identity").replace("STSong-Light", "Nowhere"), "<00240025>"),
        ("<</Type/Font/Subtype/TrueType/BaseFont/Wingdings9/FontDescriptor<</Flags 4>>>>", r"(\374)"),
    ],
    ids=["another script", "glyphs by number", "pictures"],
)
def test_text_that_a_substitute_cannot_draw(tmp_path, font, shown):
    path = with_text(tmp_path / "a.pdf", font, shown)
    for use in (load_image, lambda path: check_pdf_page(path, 1)):
        with pytest.raises(BadRow, match="does not embed the font"):
            use(path)


def test_a_font_that_is_not_needed_is_not_asked_for(tmp_path):
    assert ink(with_text(tmp_path / "latin.pdf", CHINESE, "<004100203000>")) > 50
    assert ink(with_text(tmp_path / "scan.pdf", CHINESE, "3 Tr<5408>")) == 0


@pytest.mark.parametrize("field", ["/FT/Tx/T(a)/V(x)", "/FT/Btn/T(a)/V/Yes/AS/Yes", "/AS/Yes"])
def test_a_field_is_drawn_without_its_form(tmp_path, field):
    look = "<</Yes 5 0 R>>" if "/AS" in field else " 5 0 R"
    square = stream("0 0 50 50 re f", "/Subtype/Form/BBox[0 0 180 80]")
    assert ink(with_annotation(tmp_path / "a.pdf", f"/Subtype/Widget{field}/AP<</N{look}>>", square)) == 2500
    assert ink(with_annotation(tmp_path / "a.pdf", f"/Subtype/Widget{field}/F 2/AP<</N{look}>>", square)) == 0


def test_comments_that_cannot_be_drawn(tmp_path):
    look = stream("BT/F 40 Tf 10 20 Td(A)Tj ET", "/Subtype/Form/BBox[0 0 180 80]/Resources<</Font<</F 6 0 R>>>>")
    with pytest.raises(BadRow, match="does not embed the font"):
        load_image(with_annotation(tmp_path / "a.pdf", "/Subtype/FreeText/AP<</N 5 0 R>>", look, THAI))
    with pytest.raises(BadRow, match="without its appearance"):
        load_image(with_annotation(tmp_path / "a.pdf", "/Subtype/Stamp/Name/Approved"))


@pytest.mark.parametrize(
    ("catalog", "message"),
    [("/AcroForm<</Fields[]/XFA[]>>/NeedsRendering true", "an XFA form"), ("/Collection<<>>", "a portfolio")],
)
def test_a_page_that_only_stands_for_the_document(tmp_path, catalog, message):
    with pytest.raises(BadRow, match=message):
        load_image(write_plain_pdf(tmp_path / "a.pdf", catalog=catalog))


@pytest.mark.parametrize(("limit", "value"), [("MOST_SECONDS", 0.05), ("MOST_BYTES", 2**26)])
def test_a_page_past_a_limit_stops_only_itself(tmp_path, monkeypatch, limit, value):
    """Each of nine drawings holds the next ten times."""
    forms = [
        stream("/X Do " * 10, f"/Subtype/Form/BBox[0 0 9 9]/Resources<</XObject<</X {number + 1} 0 R>>>>")
        for number in range(4, 13)
    ]
    page = "/Contents 4 0 R/Resources<</XObject<</X 5 0 R>>>>"
    path = write_plain_pdf(tmp_path / "a.pdf", page=page, objects=[*forms, stream("0 0 1 1 re f", "/Subtype/Form")])
    with monkeypatch.context() as patch, pytest.raises(BadRow, match=f"the limit of .* {'seconds' * (value < 1)}"):
        patch.setattr(pdf_process, limit, value)
        load_image(path)
    assert image_size(write_plain_pdf(tmp_path / "b.pdf")) == (400, 200)


def test_forked_workers_each_get_their_own_answers(tmp_path):
    paths = [write_plain_pdf(tmp_path / f"{turn}.pdf", page=f"/Rotate {turn}") for turn in (0, 90)] * 20
    expected = [*map(image_size, paths)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(image_size, paths, chunksize=1) == expected == [(400, 200), (200, 400)] * 20
