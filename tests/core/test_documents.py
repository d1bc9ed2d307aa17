"""Pages of PDFs and TIFFs, and HEIC photos."""

import contextlib

import numpy as np
import pytest
from PIL import Image

from tests.documents import write_encrypted_pdf, write_heic, write_pages, write_plain_pdf
from tunebook import BadRow
from tunebook.data import Fields, find_media, image_size, is_image, load_image, media_digest, pages_of
from tunebook.data.survey import share_key
from tunebook.vlm import read_conversation

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def page(number):
    """White, with its own colour in the top left quarter."""
    image = Image.new("RGB", (80 + 16 * number, 48), "white")
    image.paste(COLOURS[number], (0, 0, 40, 24))
    return image


@pytest.fixture(params=["a.pdf", "a.tiff"])
def document(request, tmp_path):
    return write_pages(tmp_path / request.param, [*map(page, range(3))])


def test_each_page_comes_back_as_it_was_written(document):
    pages = pages_of(document)
    for number, media in enumerate(pages):
        assert image_size(media) == page(number).size
        assert np.array_equal(load_image(media), page(number))
        assert np.array_equal(load_image(pages_of(document.read_bytes())[number]), page(number))
        assert media == find_media(f"{document.name}#page={number + 1}", document.parent)
        assert media == find_media({"path": document.name, "page": f"{number + 1}.0"}, document.parent)
    assert len({*map(media_digest, pages)}) == 3 and len({*map(share_key, pages)}) == 1


@pytest.mark.parametrize(
    ("number", "message"), [(0, "no page 0"), (4, "count from 1 to 3"), ("two", "whole number"), (1.5, "whole number")]
)
def test_a_wrong_page_is_found_before_loading(document, number, message):
    with pytest.raises(BadRow, match=message):
        find_media({"path": str(document), "page": number}, document.parent)


def test_no_page_is_taken_for_granted(document):
    with pytest.raises(BadRow, match="has 3 pages"):
        load_image(document)


def test_a_cut_file_is_refused(document):
    document.write_bytes(document.read_bytes()[: document.stat().st_size // 2])
    with pytest.raises(BadRow, match=r"damaged|broken"):
        [*map(load_image, pages_of(document))]


def test_pdfs_as_they_come(tmp_path):
    with pytest.raises(BadRow, match="is encrypted"):
        pages_of(write_encrypted_pdf(tmp_path / "locked.pdf"))
    turned = write_plain_pdf(tmp_path / "turned.pdf", page="/Rotate 90")
    assert image_size(turned, dpi=100) == load_image(turned, dpi=100).size == (139, 278)
    with pytest.raises(BadRow, match="Lower --dpi"):
        load_image(turned, dpi=7000)
    (tmp_path / "mailed").write_bytes(b"Content-Type: application/pdf\r\n\r\n" + turned.read_bytes())
    assert load_image(tmp_path / "mailed").size == (200, 400)


def test_what_was_typed_into_a_form_is_drawn(tmp_path):
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/V({})/DA(/Helv 40 Tf 0 g)/Rect[10 10 190 90]/F 4>>"
    entries = {"page": "/Annots[4 0 R]", "catalog": "/AcroForm<</Fields[4 0 R]/NeedAppearances true>>"}
    empty, filled = (
        np.asarray(load_image(write_plain_pdf(tmp_path / "a.pdf", objects=[field.format(text)], **entries)))
        for text in ("", "1234")
    )
    assert (empty < 100).sum() == 0 and (filled < 100).sum() > 1000


def test_a_scanners_tiff(tmp_path):
    thumbnail = page(1).resize((8, 4))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    page(0).save(tmp_path / "a.tif", save_all=True, append_images=[thumbnail])
    assert pages_of(tmp_path / "a.tif") == [tmp_path / "a.tif"] and load_image(tmp_path / "a.tif").size == (80, 48)
    page(0).convert("1").save(tmp_path / "fax.tif", dpi=(204, 98), compression="group3")
    for square, size in ((True, (80, 100)), (False, (80, 48))):
        assert image_size(tmp_path / "fax.tif", square_pixels=square) == size
        assert load_image(tmp_path / "fax.tif", square_pixels=square).size == size
    row = {"query": "?", "response": "<bbox>", "image": "fax.tif", "objects": {"bbox": [[0, 24, 80, 48]]}}
    assert read_conversation(Fields(row, tmp_path)).boxes[0][0].fractions() == [0, 0.5, 1, 1]


def test_a_tiff_that_is_cut_anywhere_never_seems_shorter(tmp_path):
    first, *others = (page(number).convert("1") for number in range(3))
    first.save(tmp_path / "a.tif", save_all=True, append_images=others, compression="group4")
    whole = (tmp_path / "a.tif").read_bytes()
    for length in range(8, len(whole), 5):
        with contextlib.suppress(BadRow):
            assert len([*map(load_image, pages_of(whole[:length]))]) == 3


def test_a_heic_photo_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # It is to be turned clockwise.
    photo = write_heic(tmp_path / "a.HEIC", page(0), exif=exif.tobytes())
    assert image_size(photo) == (48, 80) and is_image(photo)
    assert np.abs(np.asarray(load_image(photo), float) - np.asarray(page(0).rotate(-90, expand=True))).mean() < 6
    assert ".heic" not in Image.registered_extensions()
    photo.write_bytes(photo.read_bytes()[:-40])
    with pytest.raises(BadRow, match="is broken"):
        load_image(photo)


def test_a_conversation_names_its_pages(document):
    def read(**row):
        fields = Fields({"response": "x"} | row, document.parent)
        return [media for _, media in read_conversation(fields).media], fields.unused()

    first, second, third = pages_of(document)
    assert read(query="?", image=document.name, page=2) == ([second], [])
    assert read(query="?", images=[{"path": document.name, "page": 3}, f"{document.name}#page=1"]) == (
        [third, first],
        [],
    )
    with pytest.raises(BadRow, match="has 3 pages") if document.suffix == ".pdf" else contextlib.nullcontext():
        read(query="?", image=document.name, page="")
    page(0).save(picture := document.with_name("a.png"))
    assert read(query="?", image="a.png", page=17) == ([picture], ["page"])
