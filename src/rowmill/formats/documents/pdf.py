"""The text of a PDF's pages, as words, or the reason that there is none."""

import logging
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import PurePath
from typing import BinaryIO

import pypdfium2  # type: ignore[import-untyped]
import pypdfium2.raw  # type: ignore[import-untyped]

from rowmill.errors import RefusedError
from rowmill.formats.documents.pdf_page import PageText, read_page
from rowmill.formats.documents.typography import as_words
from rowmill.formats.notes import spell_places

log = logging.getLogger(__name__)

MAX_PAGES = 20_000

_UNREADABLE = re.compile("[\x00-\x08\x0b-\x1f\ufffd\ue000-\uf8ff]")


def read_pages(name: str, stream: BinaryIO, check_length: Callable[[int], None]) -> tuple[str, ...]:
    """After each page, `check_length` is given the characters so far, and may refuse them."""
    pages: list[PageText] = []
    damaged, length = [], 0
    with closing(_open(name, stream)) as pdf:
        if len(pdf) > MAX_PAGES:
            raise RefusedError(f"{name} has {len(pdf):,} pages. The limit is {MAX_PAGES:,}.")
        if pdf.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            raise RefusedError(
                f"{name} is an XFA form, whose pages only Adobe Reader can draw. Print it to a PDF "
                "from there."
            )
        pdf.init_forms()
        for number in range(1, len(pdf) + 1):
            try:
                with closing(pdf[number - 1]) as page:
                    pages.append(read_page(page))
            except pypdfium2.PdfiumError:
                pages.append(PageText(""))
                damaged.append(number)
            length += len(pages[-1].text)
            check_length(length)
    _check(name, pages, damaged)
    return as_words(page.text for page in pages)


def _open(name: str, stream: BinaryIO) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(stream)
    except pypdfium2.PdfiumError as error:
        stream.seek(0)
        raise RefusedError(f"{name} {_why_unopened(stream.read())}.") from error


def _why_unopened(data: bytes) -> str:
    """Asks PDFium itself: for a PDF with no pages, pypdfium2 reports an earlier file's error."""
    raw = pypdfium2.raw
    if handle := raw.FPDF_LoadMemDocument64(data, len(data), None):
        raw.FPDF_CloseDocument(handle)
        return "is empty: it has no pages"
    if raw.FPDF_GetLastError() in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
        return "is encrypted. Open it with its password, and save a copy without one"
    return "is damaged or incomplete, and cannot be opened. Save or fetch it again"


def _check(name: str, pages: list[PageText], damaged: list[int]) -> None:
    scanned = [number for number, page in enumerate(pages, 1) if page.scanned]
    garbled = [number for number, page in enumerate(pages, 1) if _is_garbled(page.text)]
    text = "".join(page.text for page in pages if not page.scanned)
    if not text and damaged:
        raise RefusedError(f"{name} is damaged: its pages cannot be read. Save or fetch it again.")
    if not text and scanned:
        raise RefusedError(f"{name} is scanned: its pages are pictures. {_ocr(name, 'redo')}")
    if not text:
        raise RefusedError(f"{name} is empty: its pages are blank.")
    unnamed = "fonts that do not say which letters they draw"
    if _is_garbled(text):
        raise RefusedError(f"{name} has {unnamed}. {_ocr(name, 'force')}")
    if garbled:
        log.warning("%s has %s, on %s. %s", name, unnamed, _listed(garbled), _ocr(name, "force"))
    if scanned:
        message = "%s: no text was read from scanned %s. %s"
        log.warning(message, name, _listed(scanned), _ocr(name, "redo"))
    if damaged:
        log.warning("%s: no text was read from damaged %s.", name, _listed(damaged))


def _is_garbled(text: str) -> bool:
    return 4 * len(_UNREADABLE.findall(text)) > len(text)


def _ocr(name: str, mode: str) -> str:
    """Without a mode, ocrmypdf refuses a page that has any text, such as a stamp."""
    copy = f"{PurePath(name).stem}-ocr.pdf"
    return f'To give it a text layer, run: ocrmypdf --{mode}-ocr "{name}" "{copy}"'


def _listed(pages: list[int]) -> str:
    return spell_places("page", pages[:10], len(pages))
