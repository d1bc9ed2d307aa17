"""Copies of an image stay on one side of a split, and so do the rows of a user's group."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.helpers import write_lines
from tunebook.data import Reader, find_media, near_duplicates, open_training
from tunebook.data.near_duplicates import find_groups, group_images, resembling_another
from tunebook.settings.common import DataSettings

READER = Reader(
    parse=lambda row: (find_media(row.take("image"), row.folder), row.take("label", default="")),
    shares=lambda record: record[:1],
    stratum=lambda record: record[1],
)


def photo(seed):
    colours = np.random.RandomState(seed).randint(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((160, 120), Image.Resampling.BICUBIC)


def form(seed):
    """Pages that differ in one filled-in name."""
    page, font = Image.new("RGB", (420, 594), "white"), ImageFont.load_default(12)
    draw = ImageDraw.Draw(page)
    for top in range(60, 560, 40):
        draw.text((20, top), "Name, address and amount, in block letters", "black", font)
        draw.rectangle((20, top + 16, 400, top + 34), outline="black")
    draw.text((30, 78), "".join(random.Random(seed).choices("ABCEHIKMORSTW", k=8)), "black", font)
    return page


def saved(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def three_times(image, divisor=3):
    small = image.resize((image.width // divisor, image.height // divisor))
    return [saved(image, quality=95), saved(image, quality=50), saved(small)]


def partition(images):
    found = find_groups(len(images), lambda row: [images[row]])
    return sorted(sorted(found.rows[found.groups == group].tolist()) for group in set(found.groups))


def in_threes(count):
    return [[*range(start, start + 3)] for start in range(0, 3 * count, 3)]


def test_every_kind_of_copy_is_found():
    image, turned = photo(0), Image.Exif()
    turned[0x0112] = 6
    copies = [saved(image, "PNG"), saved(image, "WEBP"), saved(image.resize((48, 48))), *three_times(image)]
    copies += [saved(image.transpose(Image.Transpose.ROTATE_90), exif=turned), copies[0]]
    others = [saved(photo(1)), saved(Image.merge("RGB", image.split()[::-1]))]
    unusable = [b"broken", saved(image)[:900], saved(Image.new("RGB", (9, 9))), saved(Image.new("RGB", (8, 8)))]
    assert partition([*copies, *others, *unusable]) == [[*range(8)], [8], [9]]
    assert partition(unusable) == partition([]) == []


def test_pages_of_one_form_stay_apart_and_keep_their_copies(monkeypatch):
    monkeypatch.setattr(near_duplicates, "LEAF_SIZE", 16)
    assert partition([copy for seed in range(12) for copy in three_times(form(seed), 2)]) == in_threes(12)


def test_a_thumbnail_that_fits_two_pages_does_not_join_them():
    groups = partition([saved(form(0)), saved(form(1)), saved(form(0).resize((21, 30)))])
    assert len(groups) == 2 and not any({0, 1} <= {*group} for group in groups)


def test_dark_images_of_16_bits_are_told_apart():
    dark = [Image.fromarray(np.asarray(photo(seed).convert("L"), np.uint16) * 16) for seed in range(4)]
    assert len(partition([saved(image, "PNG") for image in dark])) == 4


def planted(count, pairs):
    """Signatures, of which the last are noisy copies of the first."""
    generator = np.random.default_rng(0)
    signatures = generator.integers(20, 230, (count, 256), dtype=np.uint8)
    signatures[-pairs:] = signatures[:pairs] + generator.integers(0, 5, (pairs, 256), dtype=np.uint8)
    return signatures, [*range(pairs), *range(count - pairs, count)]


@pytest.mark.parametrize("count", [3000, pytest.param(1_000_000, marks=pytest.mark.scale)])
def test_the_search_finds_pairs_among_many(count):
    signatures, expected = planted(count, 500)
    assert resembling_another(signatures).tolist() == expected


def split(path, **settings):
    """The rows of the file on each side."""
    sides = open_training(DataSettings(data_path=path, val_ratio=0.3, **settings), READER)
    return [{*side.positions.tolist()} for side in sides]


@pytest.fixture
def triples(tmp_path):
    for number, content in enumerate(copy for seed in range(10) for copy in three_times(photo(seed))):
        (tmp_path / f"{number}.jpg").write_bytes(content)
    return write_lines(tmp_path / "rows.jsonl", [{"image": f"{number}.jpg"} for number in range(30)])


def test_no_validation_image_has_a_twin_in_training(triples):
    training, validation = split(triples)
    assert len(validation) == 9 and not {row // 3 for row in training} & {row // 3 for row in validation}


def test_groups_span_selections_and_are_cached_until_a_file_changes(triples, monkeypatch):
    def shared():
        records = open_training(DataSettings(data_path=triples), READER)[0]
        found = group_images(records.only(range(4)), records.only(range(4, 9)))
        return found.rows[(found.rows >= 4) & np.isin(found.groups, found.groups[found.rows < 4])].tolist()

    monkeypatch.setattr(near_duplicates, "CACHED_FROM_ROWS", 1)
    assert shared() == [4, 5]
    with monkeypatch.context() as patch:
        patch.delattr(near_duplicates, "find_groups")
        assert shared() == [4, 5]
    photo(99).save(triples.with_name("5.jpg"))
    assert shared() == [4]


def test_a_cover_that_many_documents_have_does_not_join_them(tmp_path):
    for number in range(6):
        photo(100).save(
            tmp_path / f"{number}.tif", save_all=True, append_images=[photo(number // 2)], dpi=(number + 1,) * 2
        )
    rows = [{"image": f"{number}.tif#page={page}"} for number in range(6) for page in (1, 2)]
    validation = split(write_lines(tmp_path / "rows.jsonl", rows))[1]
    assert len(validation) == 4 and len({row // 4 for row in validation}) == 1


def test_a_users_groups_stay_together_and_every_class_keeps_training_rows(tmp_path, capsys):
    for number in range(24):
        photo(number).save(tmp_path / f"{number}.png")
    spellings = (str, float, int, " {} ".format)
    for rare in range(6):
        rows = [
            {
                "image": f"{n}.png",
                "label": "rare" if n == 4 * rare + 1 else "usual",
                "patient": spellings[n % 4](n // 4),
            }
            for n in range(24)
        ]
        training, validation = split(write_lines(tmp_path / f"{rare}.jsonl", rows), columns=("patient=group",))
        assert validation and not {row // 4 for row in training} & {row // 4 for row in validation}
        assert 4 * rare + 1 in training
    assert "not used" not in "".join(capsys.readouterr())


@pytest.mark.scale
def test_real_receipts_lines_and_pages_stay_apart_and_keep_their_copies(real_data):
    files = [path for path in sorted((real_data / "ocr").rglob("*")) if path.suffix in (".jpg", ".png", ".pdf")]
    assert len(partition(files)) == len(files) > 700
    receipts = [Image.open(path).convert("RGB") for path in sorted((real_data / "ocr/sroie/img").iterdir())]
    assert partition([copy for image in receipts for copy in three_times(image)]) == in_threes(100)
