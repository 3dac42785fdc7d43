"""Scores texts by the words that they share with a question, through SQLite's BM25."""

import re
import sqlite3
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rowmill.errors import RefusedError

MAX_TERMS = 256  # of a question's distinct words, the first that count

# Thai, Japanese, Chinese and Korean, where spaces don't show the words.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
# Documents seldom ask questions, so BM25 would take these for rare and telling words.
_ASKING = re.compile(
    "wh(at|en|ere|ich|o|om|ose|y)|how|much|many|do|does|did|is|are|was|were|can|i|my|s|the|an?|of"
)


def terms(text: str) -> list[str]:
    """Words, and pairs of characters in scripts that have no spaces. FTS5 stems them."""

    def pairs(run: re.Match[str]) -> str:
        return f" {' '.join(run[0][at : at + 2] for at in range(len(run[0])))} "

    plain = _UNSPACED.sub(pairs, unicodedata.normalize("NFKC", text).casefold())
    return re.findall(r"[^\s\x00-/:-@\[-`{-\x7f\u2010-\u2027\ud800-\udfff]+", plain)


class WordIndex:
    def __init__(self, texts: Sequence[str]) -> None:
        self._count = len(texts)
        self._database = sqlite3.connect(":memory:")
        try:
            self._database.execute(
                "CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize='porter')"
            )
        except sqlite3.OperationalError as error:
            self.close()
            raise RefusedError(
                f"Searching a document needs SQLite's FTS5, which this Python lacks ({error}). "
                "Use a Python from python.org."
            ) from error
        self._database.executemany(
            "INSERT INTO words(rowid, text) VALUES (?, ?)",
            ((number, " ".join(terms(text))) for number, text in enumerate(texts)),
        )

    def scores(self, question: str) -> NDArray[np.float64]:
        """For each text. Only one that shares no word has 0."""
        scores = np.zeros(self._count)
        words = [word for word in dict.fromkeys(terms(question)) if not _ASKING.fullmatch(word)]
        if words:
            query = " OR ".join(f'"{word}"' for word in words[:MAX_TERMS])  # so none is an operator
            for number, score in self._database.execute(
                "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?", (query,)
            ):
                scores[number] = score
        return scores

    def close(self) -> None:
        self._database.close()
