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
# What other encodings make of Windows-1252, and Western text hardly has.
_UNWESTERN = re.compile(
    rb"[\x80-\xff]{4,}|(?<![A-Za-z\xc0-\xff])[\xc0-\xff]{2,3}(?![A-Za-z\xc0-\xff])"  # only accents
    rb"|(?<=[a-z])[\x8a\x8c\x8e\xc0-\xd6\xd8-\xde]"  # a capital inside a word
    rb"|(?<=[A-Za-z\xc0-\xff])[\x82\x84\x86\x87\x94\xa1-\xa5\xa7\xb1\xb3\xb6\xb9\xbc-\xbf]"
    rb"(?=[a-z\xc0-\xff])"  # a sign inside a word
    rb"|[\x83\x88\x98\xa6\xaf\xb8]|\x82[\x80-\xff]"  # signs that nobody types
)
# A sample of UTF-16 that ends in the middle of an emoji would not decode.
_SURROGATES_AT_END = re.compile(rb"(?s)(?:[\xd8-\xdf].|.[\xd8-\xdf])++\Z")
_CONTROLS = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c]")
_UTF16 = ("utf-16-le", "utf-16-be")
_HEAD = 1 << 18
_WESTERN = (
    "it is not UTF-8, so it is read as Windows-1252. "
    "If its accents come out wrong, name its encoding with --encoding."
)
_KEEP_BYTES = "rowmill-keep-bytes"


def _keep_bytes(error: UnicodeError) -> tuple[str, int]:
    """As surrogateescape, which gives up on the bytes below 128 that UTF-16 can leave over."""
    assert isinstance(error, UnicodeDecodeError)
    bad = error.object[error.start : error.end]
    if error.encoding.startswith("utf-16") and len(bad) >= 2:
        return bad[:2].decode(error.encoding, "surrogatepass"), error.start + 2
    return "".join(chr(0xDC00 + byte) for byte in bad), error.end


codecs.register_error(_KEEP_BYTES, _keep_bytes)


class DecodedText:
    def __init__(self, content: Content, encoding: str | None, notes: Notes) -> None:
        self.name = content.name
        self._content, self._notes = content, notes
        start = content.start(4096)
        start = _SURROGATES_AT_END.sub(b"", start) if b"\0" in start else start
        self.mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
        marked = _MARKS.get(self.mark)
        self.encoding = _named(encoding) if encoding is not None else marked or self._detect(start)
        if self.encoding in ("utf-16", "utf-32"):
            order = marked or _best_of(start, *_UTF16) or "le"
            self.encoding += "-be" if order.endswith("be") else "-le"
        if marked not in (None, self.encoding):
            raise RefusedError(
                f"{self.name} begins with the byte-order mark of {marked}, so it is not "
                f"{encoding}. Leave out --encoding."
            )
        with self.open() as text:
            self.head = text.read(_HEAD)

    def open(self) -> TextIO:
        stream = self._content.open()
        stream.read(len(self.mark))
        return io.TextIOWrapper(stream, self.encoding, _KEEP_BYTES, newline="")

    def lines(self) -> Iterator[str]:
        """Lines with their ends. An overlong one is cut to just over the limit of a row."""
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

    def _detect(self, start: bytes) -> str:
        """UTF-8, unless the file has the zeros of UTF-16 or over 20 bad bytes to a good accent."""
        if start.count(0) >= max(2, len(start) // 40):
            return _best_of(start, "utf-8", *_UTF16) or "utf-8"
        good, bad, sample = 0, 0, ""
        with io.TextIOWrapper(self._content.open(), "utf-8", "surrogateescape", newline="") as file:
            while text := file.read(_HEAD):
                if not text.isascii():
                    broken = len(SURROGATE.findall(text))
                    good += len(text) - len(text.encode("ascii", "ignore")) - broken
                    bad, sample = bad + broken, sample or (text if broken else "")
        if good >= bad:
            return "utf-8"
        data = sample.encode("utf-8", "surrogateescape")
        odd = sum(map(len, _UNWESTERN.findall(data)))
        western = 3 * odd <= len(data) - len(data.decode("ascii", "ignore"))
        if western and 20 * good > bad:
            return "utf-8"
        if western and _best_of(data, "cp1252"):
            self._notes.add(_WESTERN)
            return "cp1252"
        spoiled = [bool(SURROGATE.search(line)) for line in sample.splitlines()]
        if sum(spoiled) < min(max(2, len(spoiled) / 20), len(spoiled) / 2):
            return "utf-8"
        raise RefusedError(
            f"{self.name} is not UTF-8, and does not look like Windows-1252. Save it as "
            "UTF-8, or name its encoding: --encoding cp1251 (Cyrillic), gbk (Chinese), "
            "cp932 (Japanese), cp949 (Korean), cp1250 (Central European), cp1252 (Western)..."
        )


def is_noise(start: bytes) -> bool:
    """Whether it has too many control bytes for text. Marked UTF-16 may hold any byte."""
    controls = len(_CONTROLS.findall(start))
    return 20 * controls > len(start) + 100 and not start.startswith((b"\xff\xfe", b"\xfe\xff"))


def _best_of(sample: bytes, *encodings: str) -> str | None:
    from charset_normalizer import from_bytes

    # With its usual threshold, the library rejects short Western text such as "£5".
    best = from_bytes(sample, cp_isolation=list(encodings), threshold=100).best()
    return codecs.lookup(best.encoding).name if best else None


def read_text(path: str | os.PathLike[str], *, what: str, most_bytes: int) -> str:
    """A small file, such as a prompt, with LF line ends. `what` names it in a refusal."""
    try:
        with closing(Content(path)) as content:
            if len(content.start(most_bytes + 1)) > most_bytes:
                raise RefusedError(f"{content.name} is over the limit of {most_bytes:,} bytes.")
            with DecodedText(content, None, Notes("")).open() as decoded:
                text = decoded.read()
            if SURROGATE.search(text) or "\0" in text:
                raise RefusedError(f"{content.name} is not readable text. Save it as UTF-8.")
    except (RefusedError, OSError) as error:
        raise RefusedError(f"{what}: {error}") from error
    return re.sub("\r\r\n|\r\n?", "\n", text)


def _named(encoding: str) -> str:
    name = {"ansi": "cp1252", "unicode": "utf-16"}.get(encoding.lower(), encoding)
    try:
        b"a".decode(name, _KEEP_BYTES)
        return codecs.lookup(name).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise RefusedError(
            f"--encoding {encoding} is not a text encoding. Try utf-8, utf-16, cp1252 or cp1251."
        ) from None
