"""All that PDFium does, in a process of its own, which ends if a file takes too much memory or time.

PDFium has no limits, and a small file can unpack to gigabytes. `pdf_process` runs this file as a script, so it imports
nothing of tunebook.
"""

import ctypes
import os
import pickle
import re
import signal
import sys
import threading
import time
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psutil
import pypdfium2
from pypdfium2 import raw

OUT_OF_MEMORY = 3  # the exit status
NAME_BYTES = 256
EMPTY_BOX = 0.01  # PDFium gives a missing glyph a height of a thousandth of the font's size.
EAST_ASIAN_FONTS = "Install fonts for Chinese, Japanese and Korean, as with `apt install fonts-noto-cjk`"
# Their codes are those of letters, which a substitute then draws.
PICTURE_FONTS = re.compile("wingdings|webdings")
UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


class Fault(Exception):
    """Its text follows "the PDF a.pdf"."""


def count_pages(file: str | bytes) -> int:
    with _opened(file) as pdf:
        return len(pdf)


def page_size(file: str | bytes, index: int) -> tuple[float, float]:
    with _opened(file) as pdf:
        return pdf.get_page_size(index)


def check_page(file: str | bytes, index: int) -> None:
    with _opened(file) as pdf:
        _require_all_drawn(pdf, _page_with_fields(pdf, index), index)


def page_text(file: str | bytes, index: int, most_characters: int) -> str:
    with _opened(file) as pdf, closing(pdf[index].get_textpage()) as text:
        return str(text.get_text_range(count=min(most_characters, text.count_chars())))


def draw_page(file: str | bytes, index: int, scale: float) -> tuple[tuple[int, int], bytes, str, int]:
    """The size, the pixels, their mode, and the bytes in a row of them."""
    with _opened(file) as pdf:
        page = _page_with_fields(pdf, index)
        with closing(page.render(scale=scale)) as bitmap:
            _require_all_drawn(pdf, page, index)
            return (bitmap.width, bitmap.height), bytes(bitmap.buffer), bitmap.mode, bitmap.stride


_unsupported: set[int] = set()  # what PDFium has reported of the open file


@contextmanager
def _opened(file: str | bytes) -> Iterator[Any]:
    _unsupported.clear()
    try:
        with closing(pypdfium2.PdfDocument(file)) as pdf:
            if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise Fault("is an XFA form, whose pages only Adobe Reader draws. Print it to a new PDF there")
            if raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in _unsupported:
                raise Fault("is a portfolio, of which only the cover can be drawn. Save the files in it one by one")
            yield pdf
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Fault("is encrypted. Save a copy without its password") from None
        raise Fault("is damaged or incomplete, or has no pages") from None


def _annotations(page: Any) -> Iterator[tuple[int, Any]]:
    """Those that a viewer shows, each with its subtype."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        if not raw.FPDFAnnot_GetFlags(annotation) & UNSEEN:
            yield raw.FPDFAnnot_GetSubtype(annotation), annotation
        raw.FPDFPage_CloseAnnot(annotation)


def _page_with_fields(pdf: Any, index: int) -> Any:
    """PDFium draws a field only as a part of a form. A page that was copied out of its document has lost that."""
    page, has_fields = pdf[index], False
    for number, (subtype, widget) in enumerate(_annotations(page)):
        has_fields |= subtype == raw.FPDF_ANNOT_WIDGET
        if subtype == raw.FPDF_ANNOT_WIDGET and not raw.FPDFAnnot_HasKey(widget, b"Parent"):
            # It may have lost its name and type too. A signature is drawn just as it is stored.
            for key, value in {b"T": f"unnamed {number}", b"FT": "Sig"}.items():
                if not raw.FPDFAnnot_HasKey(widget, key):
                    text = ctypes.create_string_buffer(f"{value}\0".encode("utf-16-le"))
                    raw.FPDFAnnot_SetStringValue(widget, key, ctypes.cast(text, raw.FPDF_WIDESTRING))
    if not has_fields and pdf.get_formtype() == raw.FORMTYPE_NONE:
        return page
    page.close()
    callbacks = raw.FPDF_FORMFILLINFO(version=2)
    pdf.formenv = pypdfium2.PdfFormEnv(raw.FPDFDOC_InitFormFillEnvironment(pdf, callbacks), callbacks)
    return pdf[index]


def _require_all_drawn(pdf: Any, page: Any, index: int) -> None:
    """This changes the page, so it comes after drawing."""
    if raw.FPDFPage_GetAnnotCount(page):
        page.render(scale=1 / max(page.get_size())).close()  # PDFium makes up the appearances that it can.
        for subtype, annotation in _annotations(page):
            has_words = subtype in (raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_FREETEXT)
            if has_words and not raw.FPDFAnnot_HasKey(annotation, b"AP"):
                raise Fault(
                    f"has a stamp or a text box on page {index + 1} that is stored without its appearance, and cannot "
                    "be drawn. Print the page to a new PDF"
                )
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)  # The text of fields and comments becomes the page's.
        page.close()
        page = pdf[index]
    if undrawn := [*_undrawn_characters(page)]:
        font = undrawn[0][0]
        letters = "".join(letter for own, letter in undrawn if own == font)
        is_east_asian = any(unicodedata.east_asian_width(letter) in "WFH" for letter in letters)
        raise Fault(
            f"does not embed the font {font!r}, and no installed font can draw its text {letters[:20]!r} on page "
            f"{index + 1}. {EAST_ASIAN_FONTS if is_east_asian else 'Install that font'}, or save the PDF with its "
            "fonts embedded"
        )


def _undrawn_characters(page: Any) -> Iterator[tuple[str, str]]:
    """Each with its font's name."""
    fonts = {}  # by the address of a text object
    for text in page.get_objects([raw.FPDF_PAGEOBJ_TEXT], max_depth=64):
        font = raw.FPDFTextObj_GetFont(text)
        is_seen = raw.FPDFTextObj_GetTextRenderMode(text) != raw.FPDF_TEXTRENDERMODE_INVISIBLE  # unlike a scan's OCR
        if is_seen and not raw.FPDFFont_GetIsEmbedded(font):
            fonts[_address(text.raw)] = font
            # PDFium lists no characters of an object without width, such as one missing glyph. A stroke gives it some.
            raw.FPDFTextObj_SetTextRenderMode(text, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(text, 1)
            raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 0, 0)
    if not fonts:
        return
    characters = page.get_textpage()
    for number in range(characters.count_chars()):
        font = fonts.get(_address(raw.FPDFText_GetTextObject(characters, number)))
        code = raw.FPDFText_GetUnicode(characters, number)
        if not font or code > sys.maxunicode or unicodedata.category(chr(code)) in ("Cc", "Cf", "Zs", "Zl", "Zp"):
            continue
        name = _name(raw.FPDFFont_GetBaseFontName, font)
        left, bottom, right, top = characters.get_charbox(number)
        thinner, wider = sorted((abs(right - left), abs(top - bottom)))
        if thinner <= EMPTY_BOX * wider:
            is_lost = not raw.FPDFFont_GetGlyphPath(font, code, 1)
        else:  # Glyphs that are given by number are right only in the font itself.
            is_numbered = raw.FPDFText_HasUnicodeMapError(characters, number) or PICTURE_FONTS.search(name.lower())
            is_lost = bool(is_numbered) and _bare(_name(raw.FPDFFont_GetFamilyName, font)) not in _bare(name)
        if is_lost:
            yield name, chr(code)


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value


def _name(get: Any, font: Any) -> str:
    get(font, name := ctypes.create_string_buffer(NAME_BYTES), NAME_BYTES)
    return name.value.decode(errors="replace")


def _bare(name: str) -> str:
    return re.sub(r"\W", "", name.lower())


class _MemoryWatch(threading.Thread):
    """Under a limit of the system's, PDFium would leave out an image that does not fit, and not say so."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.most_bytes, self.is_working = 0, threading.Event()

    def run(self) -> None:
        process = psutil.Process()
        while self.is_working.wait():
            if process.memory_info().rss > self.most_bytes:
                os._exit(OUT_OF_MEMORY)
            time.sleep(0.02)


def serve() -> None:
    """Answers with a fault's text and a result, until its caller has gone."""
    # A job that is told to stop still finishes its step.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(stop, signal.SIG_IGN)
    reports = pypdfium2.PdfUnspHandler()
    reports.handlers["note"] = _unsupported.add
    reports.setup(add_default=False)
    (watch := _MemoryWatch()).start()
    answer: tuple[str | None, Any]
    while True:
        work, arguments, watch.most_bytes, most_seconds = pickle.load(sys.stdin.buffer)
        watch.is_working.set()
        signal.setitimer(signal.ITIMER_PROF, most_seconds)
        try:
            answer = None, globals()[work](*arguments)
        except Fault as fault:
            answer = str(fault), None
        signal.setitimer(signal.ITIMER_PROF, 0)
        watch.is_working.clear()
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        serve()
    os._exit(0)  # Nothing is left to save, and nobody to tell.
