"""Finds the file that holds an image's text: beside it, or in a folder of texts near it."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from tunebook.data.media import files_under, is_image, is_stray
from tunebook.data.splits import split_of

TEXT_SUFFIXES = (".gt.txt", ".txt", ".md")
HTML_SUFFIXES = (".html", ".htm", ".hocr")
XML_SUFFIXES = (".xml", ".page.xml", ".alto.xml", ".gt.xml")
# OCRopus, Kraken and tesstrain name the versions of one line l1.bin.png, l1.nrm.png and so on.
VERSION = re.compile(r"\.(bin|nrm|raw|dew|color|gray)$")
# Outside the folder that was named, only a folder with one of these words in its name is looked into.
TEXT_WORDS = re.compile(
    r"(?<![a-z])(label|gt|ground.?truth|text|txt|transcript(ion)?|ann(otation)?|page|alto|xml|md|markdown|html)s?(?![a-z])"
)
IMAGE_WORDS = re.compile(r"(?<![a-z])(image|img|picture|scan|jpe?g|png|tiff?)s?(?![a-z])")


def absolute(path: Path) -> Path:
    """Links stay as they are: a linked folder's neighbours are those of the link."""
    return Path(os.path.normpath(path.absolute())) if ".." in path.parts else path.absolute()


def base_name(image: Path) -> str:
    return VERSION.sub("", image.stem)


def page_name(xml: Path) -> str:
    return re.sub(r"\.(page|alto|gt)$", "", xml.stem)


def _is_version(image: Path, page: str) -> bool:
    """Such as a.png, a.nrm.png or a_bin.png, of the page a."""
    return bool(re.match(rf"{re.escape(_composed(page).partition('.')[0])}[._ -]", _composed(image.name)))


class Listings:
    """Looks into each folder once, also for a glob, whose files are opened one by one."""

    def __init__(self) -> None:
        self.files, self.folders = cache(partial(_entries, folders=False)), cache(partial(_entries, folders=True))
        self.images = cache(lambda folder: _by_each_name(filter(is_image, self.files(folder).values())))


class Pairing:
    """For the images under these `roots`. Its methods take and give absolute paths."""

    def __init__(self, roots: Sequence[Path], listings: Listings) -> None:
        self._roots, self._listings = {*map(absolute, roots)}, listings
        self._text_folders, self._bare_folders = cache(self._find_text_folders), cache(self._find_bare_folders)
        self._places = cache(self._find_places)

    def plain(self, image: Path) -> list[Path]:
        """The text files beside it that have its whole name."""
        return self._named([image.parent], (image.stem, image.name), TEXT_SUFFIXES)

    def beside(self, image: Path, suffixes: Sequence[str]) -> list[Path]:
        return self._of(image, [image.parent], suffixes)

    def nearby(self, image: Path, suffixes: Sequence[str]) -> list[Path]:
        return self._of(image, self._text_folders(image.parent), suffixes)

    def image_of(self, xml: Path, declared: str) -> Path | None:
        """The image that the file names, or else the one with its own name: beside it, above it or in a sibling.

        If both are there and are not versions of one page, it is the latter, and `is_disputed`.
        """
        stem, named = page_name(xml), self.declared_image(xml, declared)
        own = [
            path for each in self._places(xml.parent) for path in self._listings.images(each).get(_composed(stem), ())
        ]
        own = [path for path in own if path.parent == own[0].parent]
        return named if named and (not own or _is_version(named, stem)) else next(iter(own), None)

    def is_disputed(self, xml: Path, declared: str) -> bool:
        return self.declared_image(xml, declared) not in (None, self.image_of(xml, declared))

    def declared_image(self, xml: Path, declared: str) -> Path | None:
        """A path that leads away, as to where the files were made, counts only if no image nearby has its name."""
        named = Path(declared.removeprefix("file://").replace("\\", "/"))
        leads_away = named.is_absolute() or ".." in named.parts
        names = [Path(named.name), named] if leads_away else [named, Path(named.name)]
        for path in (each / name for name in names for each in self._places(xml.parent)) if is_image(named) else ():
            with suppress(OSError, ValueError):
                if path.is_file():
                    return absolute(path)
        return None

    def _find_places(self, folder: Path) -> list[Path]:
        """Where the images of the XML files in it may be."""
        siblings = self._listings.folders(folder.parent).values()
        named = [each for each in siblings if IMAGE_WORDS.search(each.name.lower()) and _may_pair(each, folder)]
        return [folder, folder.parent, *named]

    def _of(self, image: Path, folders: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
        whole = self._named(folders, (image.stem, image.name), suffixes)
        return whole or self._named(folders, (base_name(image),), suffixes)

    def _named(self, folders: Iterable[Path], stems: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
        names = [_composed(stem) + suffix for stem in stems for suffix in suffixes]
        return [files[name] for files in map(self._listings.files, folders) for name in names if name in files]

    def _find_text_folders(self, folder: Path) -> list[Path]:
        """Its own subfolders, and those that mirror it: labels/a/ for images/a/. None of them holds an image."""
        found = [*self._bare_folders(folder)]
        outside = 0
        for ancestor in (folder, *folder.parents)[:-1]:
            outside += not self._is_inside(ancestor.parent)
            if outside > 2:
                break
            siblings = [each for each in self._bare_folders(ancestor.parent) if _may_pair(ancestor, each)]
            found += [sibling / folder.relative_to(ancestor) for sibling in siblings]
        return found

    def _find_bare_folders(self, parent: Path) -> list[Path]:
        found, is_inside = [], self._is_inside(parent)
        for folder in self._listings.folders(parent).values():
            with suppress(OSError):
                if (is_inside or TEXT_WORDS.search(folder.name.lower())) and not any(
                    map(is_image, files_under(folder))
                ):
                    found.append(folder)
        return found

    def _is_inside(self, folder: Path) -> bool:
        return not self._roots.isdisjoint((folder, *folder.parents))


def _may_pair(images: Path, texts: Path) -> bool:
    """The texts in test_gt/ are not those of train_images/, though their names be the same."""
    return split_of(texts.name) in (None, split_of(images.name))


def _composed(name: str) -> str:
    """macOS and other systems disagree on whether accents in names are composed."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: Path, *, folders: bool) -> dict[str, Path]:
    """Its files, or else its folders, by their names with the suffix in lower case."""
    with suppress(OSError), os.scandir(folder) as entries:
        paths = [folder / name for name in sorted(entry.name for entry in entries if entry.is_dir() == folders)]
        return {_composed(path.stem) + path.suffix.lower(): path for path in paths if not is_stray(path)}
    return {}


def _by_each_name(images: Iterable[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in images:
        for name in {path.name, path.stem, base_name(path)}:
            found.setdefault(_composed(name), []).append(path)
    return found
