"""A PDF, text or Markdown file, as the text of its pages."""

import logging
import os
import re
from contextlib import closing
from dataclasses import dataclass

from rowmill.errors import RefusedError
from rowmill.formats.content import Content
from rowmill.formats.decoding import DecodedText, is_noise
from rowmill.formats.notes import Notes

log = logging.getLogger(__name__)

MAX_CHARACTERS = 50_000_000  # of one document's text
SUFFIXES = (".pdf", ".docx", ".html", ".htm", ".xhtml", ".txt", ".md", ".markdown")

_PDF = re.compile(rb"%PDF-\d\.\d")
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as a Word file",
    b"\xd0\xcf\x11\xe0": "an old Office file",
    b"{\\rtf": "an RTF file",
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
    """`-` is standard input. `encoding` concerns text files alone."""
    with closing(Content(path)) as content:
        name, start = content.name, content.start(1024)
        if not start:
            raise RefusedError(f"{name} is empty: it has 0 bytes. Save or fetch it again.")
        named_pdf = name.lower().endswith(".pdf")
        if _PDF.match(start) or (named_pdf and _PDF.search(start)):
            from rowmill.formats.documents.pdf import read_pages

            with content.open() as stream:
                return Document(name, read_pages(name, stream, MAX_CHARACTERS), numbered=True)
        for signature, kind in _OTHER_KINDS.items():
            if start.startswith(signature):
                raise RefusedError(f"{name} is {kind}. Save it as PDF or as plain text.")
        if named_pdf:
            raise RefusedError(
                f"{name} is damaged, or is not a PDF: it lacks a PDF's header. Fetch it again or, "
                "if it is text, end its name in .txt."
            )
        if is_noise(start):
            raise RefusedError(
                f"{name} does not look like text. rowmill ask reads PDF, text and Markdown."
            )
        pages = tuple(_read_text(content, encoding).split("\f"))
    return Document(name, pages, numbered=len(pages) > 1)


def _read_text(content: Content, encoding: str | None) -> str:
    notes = Notes(content.name)
    decoded = DecodedText(content, encoding, notes)
    with decoded.open() as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise RefusedError(
            f"{content.name} has more than {MAX_CHARACTERS:,} characters, which is the "
            "limit. Ask about a part of it."
        )
    text = _NOT_TEXT.sub("", re.sub("\r+\n?", _line_ends, text))
    for number, line in enumerate(text.split("\n"), 1):
        decoded.note_broken(number, line)
    for note in notes.sentences():
        log.warning("%s", note)
    if not text.strip():
        raise RefusedError(f"{content.name} is empty: it has no text.")
    return text


def _line_ends(match: re.Match[str]) -> str:
    """CR CR LF is one line end that was converted twice."""
    return "\n" if match[0].endswith("\n") else "\n" * len(match[0])
