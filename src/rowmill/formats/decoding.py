"""From bytes to lines of text. A byte that does not decode becomes a lone surrogate."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import closing
from typing import TextIO

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.content import CHUNK, Content
from rowmill.formats.notes import Notes

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
SURROGATE = re.compile("[\ud800-\udfff]")
_BAD_RUN = re.compile("[\udc80-\udcff]+")
_HIGH_RUN = re.compile(rb"[\x80-\xff]{4,}")
_HEAD = 1 << 18
_KEEP_BYTES = "rowmill-keep-bytes"


def _keep_bytes(error: UnicodeError) -> tuple[str, int]:
    """As surrogateescape, which gives up on the bytes below 128 that UTF-16 can leave over."""
    assert isinstance(error, UnicodeDecodeError)
    bad = error.object[error.start : error.end]
    if error.encoding.startswith("utf-16") and len(bad) >= 2:
        return bad[:2].decode(error.encoding, "surrogatepass"), error.start + 2
    return "".join(chr(0xDC00 + byte) for byte in bad), error.end


codecs.register_error(_KEEP_BYTES, _keep_bytes)


class Text:
    def __init__(self, content: Content, encoding: str | None, notes: Notes) -> None:
        self.name = content.name
        self._content, self._notes = content, notes
        with content.open() as stream:
            start = stream.read(4096)
        self._mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
        marked = _MARKS.get(self._mark)
        if encoding is None:
            self.encoding = marked or self._unmarked(start)
        else:
            self.encoding = _named(encoding)
            if self.encoding in ("utf-16", "utf-32"):
                order = marked or _wide(start) or "le"
                self.encoding += "-be" if order.endswith("be") else "-le"
            if marked not in (None, self.encoding):
                raise RefusedError(
                    f"{self.name} begins with the byte-order mark of {marked}, so it is not "
                    f"{encoding}. Leave out --encoding."
                )
        # Such a file probably came from Excel, which needs a mark to read UTF-8.
        self.wants_mark = bool(self._mark) or self.encoding != "utf-8"
        with self.open() as text:
            self.head = text.read(_HEAD)

    def open(self) -> TextIO:
        stream = self._content.open()
        stream.read(len(self._mark))
        return io.TextIOWrapper(stream, self.encoding, _KEEP_BYTES, newline="")

    def lines(self) -> Iterator[str]:
        """With their ends. A line past the limit is cut, but is still longer than the limit."""
        most = limits.ROW_CHARACTERS + 2
        with self.open() as text:
            number, cut_at_return = 0, False
            while line := text.readline(most):
                if cut_at_return:
                    cut_at_return = False
                    if line == "\n":
                        continue
                number += 1
                if len(line) == most:
                    rest = line
                    while rest and rest[-1] not in "\r\n":
                        rest = text.readline(CHUNK)
                    cut_at_return = rest.endswith("\r")
                if not line.isascii():
                    self.note_broken(number, line)
                yield line

    def note_broken(self, line: int, text: str) -> None:
        if SURROGATE.search(text):
            self._notes.at(
                line,
                f"bytes that are not {self.encoding} are kept as escapes such as \\udcff. "
                "If the file has another encoding, name it with --encoding.",
            )

    def _unmarked(self, start: bytes) -> str:
        if wide := _wide(start):
            return wide
        good = bad = 0
        sample = b""
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        with self._content.open() as stream:
            chunk = start
            while chunk:
                chunk = stream.read(CHUNK)
                text = decoder.decode(chunk, final=not chunk)
                if not text.isascii():
                    runs = _BAD_RUN.findall(text)
                    broken = sum(map(len, runs))
                    good += len(text) - len(text.encode("ascii", "ignore")) - broken
                    bad += broken
                    sample = sample or (chunk if runs else b"")
        if good >= bad:
            return "utf-8"
        return self._legacy(sample, mixed=20 * good > bad)

    def _legacy(self, sample: bytes, *, mixed: bool) -> str:
        """Western text has an accent here and there. Other scripts have whole words of them."""
        in_words = sum(map(len, _HIGH_RUN.findall(sample)))
        if 2 * in_words > len(sample) - len(sample.decode("ascii", "ignore")):
            lines = sample.splitlines()
            affected = sum(1 for line in lines if _HIGH_RUN.search(line))
            if affected < 2 or 20 * affected < len(lines):
                return "utf-8"
            raise RefusedError(
                f"{self.name} is not UTF-8, and does not look like Windows-1252. Save it as "
                "UTF-8, or name its encoding: --encoding cp1251 (Cyrillic), gbk (Chinese), "
                "cp932 (Japanese), cp949 (Korean), cp1252 (Western)..."
            )
        if mixed:
            # More is valid UTF-8 than chance explains, and Windows-1252 would garble it.
            return "utf-8"
        self._notes.add(
            "it is not UTF-8, so it is read as Windows-1252. "
            "If its accents come out wrong, name its encoding with --encoding."
        )
        return "cp1252"


def read_text(path: str | os.PathLike[str], *, what: str, most_bytes: int) -> str:
    """A small file, such as a prompt, with LF line ends. `what` names it in a refusal."""
    try:
        with closing(Content(path)) as content, content.open() as stream:
            if len(stream.read(most_bytes + 1)) > most_bytes:
                raise RefusedError(f"{content.name} is over the limit of {most_bytes:,} bytes.")
            with Text(content, None, Notes("")).open() as decoded:
                text = decoded.read()
            if SURROGATE.search(text) or "\0" in text:
                raise RefusedError(f"{content.name} is not readable text. Save it as UTF-8.")
    except (RefusedError, OSError) as error:
        raise RefusedError(f"{what}: {error}") from error
    return re.sub("\r\r\n|\r\n?", "\n", text)


def _wide(start: bytes) -> str | None:
    """UTF-16 without a mark: the ASCII in it has a zero in every other byte."""
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) < max(2, len(start) // 40) or 4 * min(even, odd) > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _named(encoding: str) -> str:
    name = {"ansi": "cp1252", "unicode": "utf-16"}.get(encoding.lower(), encoding)
    try:
        b"a".decode(name, _KEEP_BYTES)
        return codecs.lookup(name).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise RefusedError(
            f"--encoding {encoding} is not a text encoding. Try utf-8, utf-16, cp1252 or cp1251."
        ) from None
