"""Splits documents into sentences, which can be quoted, and passages, which a model is shown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rowmill.formats.documents.reading import Document
from rowmill.formats.documents.typography import CELL

SENTENCE_CHARACTERS = 400  # a longer one is cut
_LEAD_CHARACTERS = 200
_SHORT_LINE = 0.6  # of its paragraph's longest: such a line was not wrapped
_LEAST_WIDTH = 36  # characters; no text is wrapped so narrowly, but for a column's
_MOST_COLUMNS = 8  # of a table without bars

_PARAGRAPH = re.compile(r"\S.*(?:\n[^\S\n]*\S.*)*")
_STOP = re.compile(r"[.!?][\"')\u201d\u2019\u2070-\u2079\xb9\xb2\xb3]*(?:\[\d+\])?\s+|[。！？]")
_NO_STOP = re.compile(
    r"(?:\b(?:[A-Za-z]|Mrs?|Ms|Dr|Prof|St|Nos?|Nr|Art|Sec|Fig|vs|cf|approx|ca)|^\s*[\d.]+|\n\s*\d+)\Z"
)
_ITEM = re.compile(r"\s*(?:[-*\u2022#|]|\[.\]|[A-Z][\w ]{0,30}:\s)")
_NUMBERED = re.compile(
    r"\s*\(?(?:\d{1,3}(?:\.\d+)*|[A-Za-z]|[ivx]{2,4})[.)]\s|\s*\d+(?:\.\d+)+ [A-Z]"
)
_GOES_ON = re.compile(
    r"(?:\b(?:an?|the|of|to|in|on|at|by|for|from|with|than|is|are|was|were|be))\s*\Z"
)
_WIDE = re.compile("[\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]")  # as wide as two letters
# Where to cut a sentence that is too long, best first.
_CUTS = [re.compile(cut) for cut in (r"[;:]\s", r",\s|[，、]", r"\s")]
_REFERS_BACK = re.compile(r"(?:It|Its|He|His|She|Her|They|Their|Th(?:is|at|ese|ose) (?:is|are))\b")


@dataclass(frozen=True, slots=True)
class Passage:
    """A stretch of one page, letter for letter."""

    index: int  # in the order of reading, over all the documents
    document: str
    page: int | None
    line: int  # its first, within the page
    text: str


@dataclass(frozen=True, slots=True)
class Sentence(Passage):
    """A sentence, a table's row or a list's item. One that refers back includes the one before."""

    passage: int  # the index of the passage that holds it
    lead: str = ""  # what it needs from further up: its heading, or its table's first row

    @property
    def evidence(self) -> str:
        """As a model reads it."""
        return "\n".join(" ".join(part.split()) for part in (self.lead, self.text) if part)


@dataclass(frozen=True, slots=True)
class ScoredSentence:
    sentence: Sentence
    score: float  # by words and meaning together
    similarity: float | None  # by meaning alone, as `Meanings.similarities` has it


def as_read(passages: Sequence[Passage], *, named: bool = False) -> str:
    """In the order of reading. A blank line marks each gap, and each new page."""
    texts: dict[str, str] = {}
    last = None
    for passage in sorted(passages, key=lambda passage: passage.index):
        gap = "\n" if last == (passage.index - 1, passage.page) else "\n\n"
        before = texts.get(passage.document)
        texts[passage.document] = before + gap + passage.text if before else passage.text
        last = passage.index, passage.page
    return "\n\n".join(f"Document {name}:\n" * named + text for name, text in texts.items())


def split(documents: Sequence[Document], characters: int) -> tuple[list[Passage], list[Sentence]]:
    """A passage is one sentence, or as many whole ones as fit in `characters`."""
    passages: list[Passage] = []
    sentences: list[Sentence] = []
    for document in documents:
        lead = ""
        for number, page in enumerate(document.pages, 1):
            place = document.name, number if document.numbered else None
            line, opened, before = 1, None, (0, 0)
            for start, stop, header in _sentences(page):
                above, line = line, line + page.count("\n", before[0], start)
                if opened is None or stop - opened > characters:
                    opened, first = start, line
                else:
                    passages.pop()
                passages.append(Passage(len(passages), *place, first, page[opened:stop]))
                text = page[start:stop]
                joins = 0 < before[1] - before[0] <= _LEAD_CHARACTERS and _REFERS_BACK.match(text)
                quoted = (above, page[before[0] : stop]) if joins else (line, text)
                lead = header or ("" if joins else lead)
                sentences.append(Sentence(len(sentences), *place, *quoted, len(passages) - 1, lead))
                lead, before = "" if header else _as_lead(text), (start, stop)
    return passages, sentences


def _as_lead(text: str) -> str:
    """A heading, or the start of a sentence that was cut, belongs with what follows."""
    if text[-1].isalnum() or text[-1] in ":,;" or (len(text) < 40 and text[0].isdigit()):
        return text if len(text) <= _LEAD_CHARACTERS else text[:_LEAD_CHARACTERS].rpartition(" ")[0]
    return ""


def _sentences(page: str) -> Iterator[tuple[int, int, str]]:
    """Where each starts and stops, and its table's header if it is a row below one."""
    for paragraph in _PARAGRAPH.finditer(page):
        lines = paragraph[0].split("\n")
        is_table = _is_table(lines)
        ends = [paragraph.start() + at for at in _breaks(lines, is_table)]
        for stop in () if is_table else _STOP.finditer(page, *paragraph.span()):
            before = page[max(paragraph.start(), stop.start() - 12) : stop.start()]
            if not (stop[0][0] == "." and _NO_STOP.search(before)):
                ends.append(stop.end())
        for start, end in pairwise(sorted({paragraph.start(), *ends, paragraph.end()})):
            header = lines[0][:_LEAD_CHARACTERS] if is_table and start > paragraph.start() else ""
            for first, last in _cut(page, start, end, SENTENCE_CHARACTERS):
                if text := page[first:last].strip():
                    first = page.index(text[0], first)
                    yield first, first + len(text), header


def _breaks(lines: Sequence[str], is_table: bool) -> Iterator[int]:
    """Where the lines of a paragraph start that do not go on from the one above."""
    at, width = 0, max(_LEAST_WIDTH, *map(_width, lines))
    is_list = sum(bool(_NUMBERED.match(line)) for line in lines) > 1
    for line, following in pairwise(lines):
        at += len(line) + 1
        short = _width(line) < _SHORT_LINE * width and not following.lstrip()[0].islower()
        numbered = _NUMBERED.match(following) and (is_list or line.rstrip()[-1] in ".:;")
        if is_table or (
            (short or numbered or _ITEM.match(following)) and not _GOES_ON.search(line)
        ):
            yield at


def _width(line: str) -> int:
    return len(line) + len(_WIDE.findall(line))


def _is_table(lines: Sequence[str]) -> bool:
    """As `table_text` and Markdown write one."""
    if len(lines) < 2:
        return False
    if all(CELL.strip() in line for line in lines):
        return True
    [width, *others] = {len(line.split()) for line in lines}
    is_prose = any(line.endswith(".") or ", " in line for line in lines) or width > _MOST_COLUMNS
    return len(lines) > 2 and not others and not is_prose


def _cut(text: str, start: int, end: int, most: int) -> Iterator[tuple[int, int]]:
    while end - start > most:
        stop = best_cut(text, _CUTS, start + most // 3, start + most)
        yield start, stop
        start = stop
    yield start, end


def best_cut(text: str, patterns: Sequence[re.Pattern[str]], first: int, last: int) -> int:
    """Where the first pattern that is in text[first:last] ends for the last time, or `last`."""
    for pattern in patterns:
        if cuts := [match.end() for match in pattern.finditer(text, first, last)]:
            return cuts[-1]
    return last
