"""Splits documents into passages, and ranks them for a question by SQLite's BM25."""

import re
import sqlite3
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rowmill.errors import RefusedError
from rowmill.formats.documents.reading import Document

MAX_TERMS = 256  # of a question's distinct words, the first that count
_WEAKEST = 0.1  # of the best passage's score; below it, a passage is noise
_NO_EVIDENCE = 0.001  # FTS5 gives a millionth to a word that most passages have

# Where to end a passage, best first: a paragraph, a sentence, a line, a word.
_ENDS = [re.compile(end) for end in (r"\n\s*\n", r"[.!?][\"')\u201d]?\s|[。！？]", r"\n", r"\s")]
# Thai, Japanese, Chinese and Korean, where spaces don't show the words.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")


@dataclass(frozen=True, slots=True)
class Passage:
    """It never crosses a page."""

    index: int  # in the order of reading, over all the documents
    document: str
    page: int | None
    line: int  # its first, within the page
    text: str


def split(documents: Sequence[Document], characters: int) -> list[Passage]:
    passages: list[Passage] = []
    for document in documents:
        for number, page in enumerate(document.pages, 1):
            line = 1
            for piece in _pieces(page, characters):
                if text := piece.strip():
                    first = line + piece.count("\n", 0, len(piece) - len(piece.lstrip()))
                    place = number if document.numbered else None
                    passages.append(Passage(len(passages), document.name, place, first, text))
                line += piece.count("\n")
    return passages


def _pieces(text: str, characters: int) -> Iterator[str]:
    start = 0
    while len(text) - start > characters:
        stop = start + characters
        for pattern in _ENDS:
            if ends := [m.end() for m in pattern.finditer(text, start + characters // 3, stop)]:
                stop = ends[-1]
                break
        yield text[start:stop]
        start = stop
    yield text[start:]


def _terms(text: str) -> list[str]:
    """Words, and pairs of characters in scripts that have no spaces. FTS5 stems them."""

    def pairs(run: re.Match[str]) -> str:
        return f" {' '.join(run[0][at : at + 2] for at in range(len(run[0])))} "

    plain = _UNSPACED.sub(pairs, unicodedata.normalize("NFKC", text).casefold())
    return re.findall(r"[^\s\x00-/:-@\[-`{-\x7f\u2010-\u2027\ud800-\udfff]+", plain)


class Index:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        self._database = sqlite3.connect(":memory:")
        try:
            self._database.execute(
                "CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize='porter')"
            )
        except sqlite3.OperationalError as error:
            self.close()
            raise RefusedError(
                f"Choosing passages needs SQLite's FTS5, which this Python lacks ({error}). "
                "Use a Python from python.org, or a shorter document."
            ) from error
        self._database.executemany(
            "INSERT INTO words(rowid, text) VALUES (?, ?)",
            ((passage.index, " ".join(_terms(passage.text))) for passage in passages),
        )

    def search(self, question: str, most: int) -> list[Passage]:
        """Best first. Empty if no word of the question tells the passages apart."""
        terms = list(dict.fromkeys(_terms(question)))[:MAX_TERMS]
        if not terms:
            return []
        found = self._database.execute(
            "SELECT rowid, -bm25(words) AS score FROM words WHERE words MATCH ? "
            "ORDER BY score DESC, rowid LIMIT ?",
            (" OR ".join(f'"{term}"' for term in terms), most),  # quoted, no term is an operator
        ).fetchall()
        least = max(_NO_EVIDENCE, _WEAKEST * found[0][1]) if found else 0
        return [self._passages[index] for index, score in found if score >= least]

    def close(self) -> None:
        self._database.close()
