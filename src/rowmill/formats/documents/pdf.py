"""The text of a PDF's pages, as words, or the reason that there is none."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from contextlib import closing
from typing import BinaryIO

import pypdfium2  # type: ignore[import-untyped]
import pypdfium2.raw  # type: ignore[import-untyped]

from rowmill.errors import RefusedError
from rowmill.formats.notes import spell_places

log = logging.getLogger(__name__)

MAX_PAGES = 20_000

_OCR = "Add a text layer with an OCR program such as ocrmypdf"
_STAMP = 20  # characters: a scan may bear a page number or a date as text
_BREAK = "\ufffe"  # PDFium puts this in place of a hyphen and the line end after it
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_UNMARKED_BREAK = re.compile(r"(?<=[^\W\d])[-\u2010\xad] *\n *(?=[^\W\d])")
_BROKEN_WORD = re.compile(rf"\b(\w*){_BREAK}(\w*)")
_UNREADABLE = re.compile("[\x00-\x08\x0b-\x1f\ufffd\ue000-\uf8ff]")


def read_pages(name: str, stream: BinaryIO, most_characters: int) -> tuple[str, ...]:
    pages: list[str] = []
    scanned, damaged, length = [], [], 0
    with closing(_open(name, stream)) as pdf:
        if len(pdf) > MAX_PAGES:
            raise RefusedError(f"{name} has {len(pdf):,} pages. The limit is {MAX_PAGES:,}.")
        for number in range(1, len(pdf) + 1):
            try:
                with closing(pdf[number - 1]) as page:
                    text = page.get_textpage().get_text_range(errors="replace").strip()
                    if _is_picture(page, text):
                        scanned.append(number)
            except pypdfium2.PdfiumError:
                text = ""
                damaged.append(number)
            if (length := length + len(text)) > most_characters:
                raise RefusedError(
                    f"{name} has more than {most_characters:,} characters, which is the limit. "
                    "Ask about a part of it."
                )
            pages.append(text.replace("\r\n", "\n"))
    _check(name, pages, scanned, damaged)
    return as_words(pages)


def as_words(pages: Iterable[str]) -> tuple[str, ...]:
    """Spell out ligatures, and join the words that a line or a page broke."""
    texts = [_UNMARKED_BREAK.sub(_BREAK, page.translate(_LIGATURES)) for page in pages]
    for index in range(len(texts) - 1):
        rest = re.match(r"([^\W\d]\S*)\s*", texts[index + 1])
        if rest and rest[1][0].islower() and re.fullmatch(r"[^\W\d][-\xad]", texts[index][-2:]):
            texts[index] = texts[index][:-1] + _BREAK + rest[1]
            texts[index + 1] = texts[index + 1][rest.end() :]
    whole = "\n".join(texts).casefold()
    words = set(re.findall(r"\w+", whole))
    compounds = set(re.findall(r"\b(?=(\w+-\w+))", whole))

    def join(match: re.Match[str]) -> str:
        """The hyphen stays only where the document or the spelling shows that it belongs."""
        left, right = match[1], match[2]
        belongs = (left + right).casefold() not in words and (
            f"{left}-{right}".casefold() in compounds
            or not (left + right).isalpha()
            or (right[:1].isupper() and not left.isupper())
        )
        return f"{left}-{right}" if belongs else left + right

    joined = (_BROKEN_WORD.sub(join, text) for text in texts)
    return tuple(re.sub(f"[{_BREAK}\xad\x00-\x08\x0b-\x1f]", "", text) for text in joined)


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


def _is_picture(page: pypdfium2.PdfPage, text: str) -> bool:
    """Whether what the page shows is not in its text: an image, or letters drawn as shapes."""
    if len(text) > _STAMP:
        return False
    kinds = [item.type for item in page.get_objects()]
    drawn = not text and kinds.count(pypdfium2.raw.FPDF_PAGEOBJ_PATH) > _STAMP
    return drawn or pypdfium2.raw.FPDF_PAGEOBJ_IMAGE in kinds


def _check(name: str, pages: list[str], scanned: list[int], damaged: list[int]) -> None:
    pictures = set(scanned)
    text = "".join(page for number, page in enumerate(pages, 1) if number not in pictures)
    if not text and damaged:
        raise RefusedError(f"{name} is damaged: its pages cannot be read. Save or fetch it again.")
    if not text and scanned:
        raise RefusedError(f"{name} is scanned: its pages are pictures, with no text. {_OCR}.")
    if not text:
        raise RefusedError(f"{name} is empty: its pages are blank.")
    if 4 * len(_UNREADABLE.findall(text)) > len(text):
        raise RefusedError(f"{name} has fonts that do not say which letters they draw. {_OCR}.")
    if scanned:
        log.warning("%s: no text was read from scanned %s. %s.", name, _listed(scanned), _OCR)
    if damaged:
        log.warning("%s: no text was read from damaged %s.", name, _listed(damaged))


def _listed(pages: list[int]) -> str:
    return spell_places("page", pages[:10], len(pages))
