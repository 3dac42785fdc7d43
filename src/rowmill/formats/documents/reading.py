"""A PDF, Word, HTML, text or Markdown file, as the text of its pages."""

import logging
import os
import re
import unicodedata
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from rowmill.errors import RefusedError
from rowmill.formats.content import Content
from rowmill.formats.decoding import DecodedText, is_noise
from rowmill.formats.notes import Notes

log = logging.getLogger(__name__)

MAX_CHARACTERS = 50_000_000  # of one document's text

_PDF = re.compile(rb"%PDF-\d\.\d")
_HTML = re.compile(r"(?is)\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*+<(!doctype html|html|head|body)\b")
_HTML_NAME = re.compile(r"(?i)\.x?html?(\.gz)?$")
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*")
_OTHER_KINDS = {
    b"\xd0\xcf\x11\xe0": "an old Office file, or one with a password",
    b"{\\rtf": "an RTF file",
    b"SQLite format 3\0": "a database",
}
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f\ufeff]|\x1b\\[[0-9;]*m")  # or a log's colours


@dataclass(frozen=True)
class Document:
    name: str
    pages: tuple[str, ...]
    numbered: bool  # a text file has no page numbers, unless form feeds part it

    @property
    def text(self) -> str:
        return "\n\n".join(page for page in self.pages if page.strip())


def read_document(path: str | os.PathLike[str], encoding: str | None = None) -> Document:
    """`-` is standard input. `encoding` concerns text and HTML alone."""
    with closing(Content(path)) as content:
        name, start = content.name, content.start(1024)
        if not start:
            raise RefusedError(f"{name} is empty: it has 0 bytes. Save or fetch it again.")
        named_pdf = name.lower().endswith(".pdf")
        if _PDF.match(start) or (named_pdf and _PDF.search(start)):
            from rowmill.formats.documents.pdf import read_pages

            with content.open() as stream:
                pages = read_pages(name, stream, partial(_check_length, name))
            return Document(name, pages, numbered=True)
        _refuse_other_kinds(name, start)
        if start.startswith(b"PK\x03\x04"):
            from rowmill.formats.documents.word import word_text

            with content.open() as stream:
                text = word_text(name, stream)
        elif named_pdf or name.lower().endswith(".docx"):
            kind = "a PDF" if named_pdf else "a Word file"
            raise RefusedError(
                f"{name} is damaged, or is not {kind}: it lacks the header of one. Fetch it again "
                "or, if it is text, end its name in .txt."
            )
        elif is_noise(start):
            raise RefusedError(
                f"{name} does not look like text. A document is PDF, Word, HTML, text or Markdown."
            )
        elif _is_html(name, start):
            from rowmill.formats.documents.html import html_text

            declared = encoding is None and b"charset" in start.lower()
            markup = (
                content.start(MAX_CHARACTERS + 1) if declared else _read_text(content, encoding)
            )
            _check_length(name, len(markup))
            text = html_text(markup)
        else:
            text = _read_text(content, encoding)
    _check_length(name, len(text))
    if not text.strip():
        raise RefusedError(f"{name} is empty: it has no text.")
    pages = tuple(unicodedata.normalize("NFC", text).split("\f"))
    return Document(name, pages, numbered=len(pages) > 1)


def _refuse_other_kinds(name: str, start: bytes) -> None:
    for signature, kind in _OTHER_KINDS.items():
        if start.startswith(signature):
            raise RefusedError(f"{name} is {kind}. Save it as PDF, .docx or plain text.")
    if start.startswith(_PICTURES):
        raise RefusedError(
            f"{name} is a scan or another picture. To make a PDF with a text layer of it, run: "
            f'ocrmypdf --image-dpi 300 "{name}" text.pdf'
        )


def _is_html(name: str, start: bytes) -> bool:
    letters = start.decode("ascii", "ignore").replace("\0", "")  # UTF-16 has a zero beside each
    return bool(_HTML_NAME.search(name) or _HTML.match(letters))


def _check_length(name: str, characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise RefusedError(
            f"{name} has more than {MAX_CHARACTERS:,} characters, which is the limit. Ask about a "
            "part of it."
        )


def _read_text(content: Content, encoding: str | None) -> str:
    notes = Notes(content.name)
    decoded = DecodedText(content, encoding, notes)
    with decoded.open() as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    _check_length(content.name, len(text))
    text = _NOT_TEXT.sub("", re.sub("\r+\n?", _line_ends, text))
    for number, line in enumerate(text.split("\n"), 1):
        decoded.note_broken(number, line)
    for note in notes.sentences():
        log.warning("%s", note)
    return text


def _line_ends(match: re.Match[str]) -> str:
    """CR CR LF is one line end that was converted twice."""
    return "\n" if match[0].endswith("\n") else "\n" * len(match[0])
