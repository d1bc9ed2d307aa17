"""Finds images that are copies of one another: saved again, converted, or scaled.

Coarse signatures find the images that resemble another, fine ones propose their originals, and a comparison of the two
images decides. So pages of one form stay apart by what is filled in. Cropped and retouched copies are not found.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tunebook.cache import cache_folder, keep, note_written
from tunebook.console import track
from tunebook.core.errors import BadRow
from tunebook.core.files import digest, file_digest, new_file
from tunebook.data.formats.pdf_tiff import DocumentPage, as_stream
from tunebook.data.images import MAX_PIXELS, load_image
from tunebook.data.media import Media, media_digest
from tunebook.data.selection import Selection
from tunebook.data.survey import HAS_IMAGES
from tunebook.hardware import ranks

CACHED_FROM_ROWS = 1000
COARSE_SIDE, FINE_SIDE, SIGNATURES_FROM_SIDE, COMPARED_SIDE = 16, 48, 256, 1024
COARSE_DISTANCE = 8  # the most between copies, as a root mean square of 255
TREES, LEAF_SIZE = 8, 256
LARGER = 1.1
BLANK_RANGE = 2  # of 255
# The most by which a patch of a copy may differ, as a share of the images' contrast. Scaling without antialiasing adds.
TOLERANCE, SCALED_TOLERANCE = 0.12, 0.2
BRIGHTNESS_PATCH, COLOUR_PATCH = 3, 8  # JPEG keeps colour more coarsely

ENTRY = np.dtype([(name, np.int64) for name in ("row", "place", "is_page", "content", "pixels", "size")])


@dataclass(frozen=True)
class ImageGroups:
    """Each array has an entry for each image of each record. Blank and unreadable images have none."""

    rows: np.ndarray  # the record's index, counting on from one selection to the next
    places: np.ndarray  # among the record's images
    contents: np.ndarray  # the same number for the same bytes
    groups: np.ndarray  # the same number for an image and all its copies
    is_page: np.ndarray  # whether it is a page of a PDF or a TIFF


def group_images(*selections: Selection[Any]) -> ImageGroups:
    """Of the images that the records' readers name in `shares`. Every rank must call this."""
    starts = np.cumsum([0, *map(len, selections)])
    has_images = np.concatenate([each.numbers(HAS_IMAGES) for each in selections])

    def images_of(row: int) -> list[Media]:
        if not has_images[row]:
            return []
        number = int(starts.searchsorted(row, "right")) - 1
        return selections[number].images(row - starts[number])

    path = _cache_path(selections) if has_images.sum() >= CACHED_FROM_ROWS else None
    if found := ranks.on_main(lambda: path and _read_cached(keep(path))):
        return found
    found = find_groups(int(starts[-1]), images_of)
    if path and ranks.is_main():
        with suppress(OSError):  # Without a cache, the next run looks again.
            path.parent.mkdir(parents=True, exist_ok=True)
            with new_file(path) as hidden, hidden.open("wb") as file:
                np.savez(file, **vars(found))
            note_written(path)
    return found


def _cache_path(selections: Sequence[Selection[Any]]) -> Path:
    states = [(each.fingerprint, each.media_state, each.shares[0].file.reader.purpose) for each in selections]
    return cache_folder() / "near-duplicates" / digest(states, file_digest(Path(__file__)))


def _read_cached(path: Path) -> ImageGroups | None:
    with suppress(OSError, ValueError, EOFError), np.load(path) as stored:
        return ImageGroups(**stored)
    return None


def find_groups(rows: int, images_of: Callable[[int], Sequence[Media]]) -> ImageGroups:
    """`group_images` for any rows, without the cache. Every rank must call this."""
    entries, coarse = map(np.concatenate, zip(*ranks.together(lambda: _look_at_all(rows, images_of)), strict=True))
    # Files with the same bytes count once. The best images come first, in an order that no rank count changes.
    _, firsts, numbers = np.unique(entries["content"], return_index=True, return_inverse=True)
    order = np.lexsort((-entries["size"][firsts], -entries["pixels"][firsts]))
    distinct, numbers = firsts[order], order.argsort()[numbers]
    alike = ranks.on_main(lambda: resembling_another(coarse[distinct]))
    suspects = entries[distinct[alike]]

    def media(number: int) -> Media:
        return images_of(int(suspects["row"][number]))[int(suspects["place"][number])]

    fine = np.zeros((len(suspects), FINE_SIDE**2), np.uint8)
    for rank, part in enumerate(ranks.together(lambda: _look_closer(len(suspects), media))):
        fine[rank :: ranks.world_size()] = part
    candidates = ranks.on_main(lambda: likely_originals(fine, suspects["pixels"], suspects["size"]))
    # A copy has one original, so a thumbnail that is too small to tell two pages apart does not join them.
    originals = np.arange(len(distinct))
    for confirmed in ranks.together(lambda: _confirm(candidates, media)):
        originals[alike[[*confirmed]]] = alike[[*confirmed.values()]]
    while (originals != originals[originals]).any():
        originals = originals[originals]
    return ImageGroups(entries["row"], entries["place"], entries["content"], originals[numbers], entries["is_page"] > 0)


def _my_share(count: int, description: str) -> Iterable[int]:
    mine = range(ranks.rank(), count, ranks.world_size())
    return track(mine, description, len(mine))


def _look_at_all(rows: int, images_of: Callable[[int], Sequence[Media]]) -> tuple[np.ndarray, np.ndarray]:
    """This rank's entries, and their coarse signatures."""
    known: dict[int, tuple[int, bytes]] = {}
    entries, signatures = [], bytearray()
    for row in _my_share(rows, "looking for near-duplicates"):
        for place, media in enumerate(images_of(row)):
            if (content := int(digest(media_digest(media))[:15], 16)) not in known:
                known[content] = _signature(media, COARSE_SIDE)
            pixels, signature = known[content]
            if pixels:
                entries.append((row, place, isinstance(media, DocumentPage), content, pixels, _file_size(media)))
                signatures += signature
    return np.array(entries, ENTRY), np.frombuffer(signatures, np.uint8).reshape(-1, COARSE_SIDE**2)


def _look_closer(count: int, media: Callable[[int], Media]) -> np.ndarray:
    signatures = (_signature(media(number), FINE_SIDE)[1] for number in _my_share(count, "looking at similar images"))
    return np.frombuffer(b"".join(signatures), np.uint8).reshape(-1, FINE_SIDE**2)


def _signature(media: Media, side: int) -> tuple[int, bytes]:
    """The image's number of pixels, or 0 if it is blank or unreadable; and a grey square of it."""
    with suppress(BadRow):  # It is a video, or is reported when its turn comes.
        image, pixels = _open(media, SIGNATURES_FROM_SIDE)
        if _contrast(image) > BLANK_RANGE:
            return pixels, image.convert("L").resize((side, side), Image.Resampling.BILINEAR).tobytes()
    return 0, bytes(side**2)


def _file_size(media: Media) -> int:
    return len(media) if isinstance(media, bytes) else media.stat().st_size if isinstance(media, Path) else 0


def _open(media: Media, side: int) -> tuple[Image.Image, int]:
    """Upright and at most `side` long, with its own number of pixels. A JPEG decodes much faster at a smaller size."""
    if not isinstance(media, DocumentPage):
        faults = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning)
        with suppress(*faults), as_stream(media) as stream, Image.open(stream, formats=["JPEG"]) as jpeg:
            if (pixels := jpeg.width * jpeg.height) <= MAX_PIXELS:
                jpeg.thumbnail((side, side), Image.Resampling.BICUBIC, reducing_gap=1.0)
                return load_image(jpeg), pixels
    image = load_image(media)
    pixels = image.width * image.height
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    return image, pixels


def _contrast(image: Image.Image) -> int:
    darkest, brightest = np.array(image.getextrema()).T
    return int((brightest - darkest).max())


def resembling_another(signatures: np.ndarray) -> np.ndarray:
    """The indices of those that are near another."""
    is_alike = np.zeros(len(signatures), bool)
    for leaf, squared in _distances_in_leaves(signatures):
        np.fill_diagonal(squared, np.inf)
        is_alike[leaf] |= squared.min(axis=1) <= COARSE_DISTANCE**2 * signatures.shape[1]
    return np.flatnonzero(is_alike)


def likely_originals(signatures: np.ndarray, pixels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each image, two that come before it, or -1: the nearest better one, and the nearest other.

    Better ones have more pixels or a larger file. The thumbnails of one form are more like each other than like their
    own pages, so the nearest of all is not enough.
    """
    found, distances = np.full((len(signatures), 2), -1), np.full((len(signatures), 2), np.inf)
    for leaf, squared in _distances_in_leaves(signatures):
        is_better = (pixels[leaf] > LARGER * pixels[leaf, None]) | (sizes[leaf] > LARGER * sizes[leaf, None])
        for kind, allowed in enumerate((is_better, ~is_better)):
            among = np.where(allowed & (leaf < leaf[:, None]), squared, np.inf)
            is_nearer = (least := among.min(axis=1)) < distances[leaf, kind]
            found[leaf[is_nearer], kind] = leaf[among[is_nearer].argmin(axis=1)]
            distances[leaf[is_nearer], kind] = least[is_nearer]
    return found


def _distances_in_leaves(signatures: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Small sets of indices, with their squared distances. Two near signatures most likely meet in one."""
    generator = np.random.RandomState(0)
    for _ in range(TREES if len(signatures) > LEAF_SIZE else 1):
        for leaf in _leaves(signatures, generator):
            points = signatures[leaf].astype(np.float32) - signatures[leaf[0]]  # Small numbers stay exact.
            lengths = np.einsum("ij,ij->i", points, points)
            yield leaf, lengths[:, None] + lengths - 2 * (points @ points.T)


def _leaves(signatures: np.ndarray, generator: np.random.RandomState) -> Iterator[np.ndarray]:
    """Of a random projection tree, which halves even a dense cluster.

    It halves along the line between two members that are next in order, and so of like quality. That parts images by
    what they show, and not originals from copies.
    """
    pending = [np.arange(len(signatures))] if len(signatures) else []
    while pending:
        if len(members := pending.pop()) <= LEAF_SIZE:
            yield members
            continue
        first, second = signatures[members[generator.randint(len(members) - 1) :][:2]].astype(np.float32)
        members = generator.permutation(members)  # Ties fall differently in each tree.
        heights = np.einsum("ij,j->i", signatures[members], first - second)
        pending += map(np.sort, np.array_split(members[heights.argsort(kind="stable")], 2))


def _confirm(candidates: np.ndarray, media: Callable[[int], Media]) -> dict[int, int]:
    """This rank's copies, each with its original."""
    originals = {}
    for number in _my_share(len(candidates), "comparing similar images"):
        with suppress(BadRow):
            image = _open(media(number), COMPARED_SIDE)[0]
            for candidate in candidates[number].tolist():
                if candidate >= 0 and is_copy(image, _open(media(candidate), COMPARED_SIDE)[0]):
                    originals[number] = candidate
                    break
    return originals


def is_copy(image: Image.Image, original: Image.Image) -> bool:
    """Whether they agree everywhere, at the size of the smaller. A mean would miss a changed word on a page."""
    is_scaled = original.width * original.height >= 2 * image.width * image.height
    return difference(image, original) <= (SCALED_TOLERANCE if is_scaled else TOLERANCE)


def difference(first: Image.Image, second: Image.Image) -> float:
    """The largest in any small patch, as a share of the images' contrast."""
    size = min(first.width, second.width), min(first.height, second.height)
    pair = [each.resize(size, Image.Resampling.BICUBIC) for each in (first, second)]
    largest = 0
    for mode, patch in (("L", BRIGHTNESS_PATCH), ("RGB", COLOUR_PATCH)):
        patches = -(-size[0] // patch), -(-size[1] // patch)
        a, b = (np.asarray(each.convert(mode).resize(patches, Image.Resampling.BILINEAR), np.int16) for each in pair)
        largest = max(largest, int(abs(a - b).max()))
    return largest / max(1, *map(_contrast, pair))
