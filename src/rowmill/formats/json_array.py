"""A JSON array of rows, read one at a time. Also indented objects in a run, as jq prints them."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.decoding import DecodedText
from rowmill.formats.jsonl import PADDING, as_row, decode_value, parse_row
from rowmill.formats.notes import Notes
from rowmill.formats.row import Row

_WINDOW = 1 << 16
_LONGEST_TOKEN = 12  # "\ud83d\ude00". An error nearer the window's end may be one that is cut off.
_GAP = re.compile(f"[{PADDING},]*")
_LINE_END = re.compile(r"\r\n?|\n")
# A string cannot hold a line end, so one that is left open spoils no more than its own line.
_TOKEN = re.compile(r'"(?:[^"\\\r\n]++|\\.)*+"?|[\[{]+|[\]},\r\n]')
_SIBLING = re.compile(r"([ \t]*)\{")


def holds_lines(head: str, *, expected: bool) -> bool:
    """Whether JSON that begins with `head` has a row a line. Extensions often say otherwise."""
    head = head.lstrip(PADDING)
    first, *rest = _LINE_END.split(head, maxsplit=1)
    try:
        whole = not first[decode_value(first)[1] :].strip(PADDING + ",")
    except (ValueError, RecursionError):
        whole = False
    if whole:
        return not head.startswith("[") or bool(rest and rest[0].strip(PADDING))
    if expected:
        return not re.match(r'\[\s*[{\]]|\{[ \t]*[\r\n]\s*"', head)
    return not head.startswith("[") and bool(rest) and rest[0].startswith("{")


def read_array(text: DecodedText, notes: Notes) -> Iterator[Row]:
    with text.open() as stream:
        window, inside = _Window(stream), False
        while first := window.next_character():
            if first == ("]" if inside else "["):
                inside = not inside
                window.take(window.start + 1)
            else:
                yield _next_row(window, text)
        if inside:
            notes.add("its array has no closing ], so the file may have been cut short.")


def _next_row(window: "_Window", text: DecodedText) -> Row:
    line, more = window.line, True
    while True:
        try:
            value, end = decode_value(window.text, window.start)
            if isinstance(value, dict) and end - window.start <= limits.ROW_CHARACTERS:
                element = window.take(end)
                text.note_broken(line, element)
                return as_row(line, value, _on_one_line(element))
            cut = False
        except json.JSONDecodeError as error:
            cut = error.pos > len(window.text) - _LONGEST_TOKEN
            cut = cut or error.msg.startswith("Unterminated")
        except RecursionError:
            cut = False
        # An element that the window cuts off may be sound, so more is read before it is judged.
        found = (
            None if cut and more else _end_of_element(window.text, window.start, window.indent())
        )
        if found is not None or not more:
            break
        if len(window.text) - window.start > limits.ROW_CHARACTERS:
            raise RefusedError(
                f"{text.name}, line {line}: the row that starts here does not end within "
                f"the limit of {limits.ROW_CHARACTERS:,} characters. Mend or remove it. "
                "The file must be an array of rows, with no object around it."
            )
        more = window.grow()
    row = parse_row(line, window.take(found or len(window.text)).rstrip(PADDING + ","))
    if row.problem and window.line > line:
        row.problem += f" It runs to line {window.line}."
    return row


def _on_one_line(text: str) -> str:
    first, *rest = (line.strip(" \t") for line in _LINE_END.split(text))
    return first + (" " if rest and first != "{" else "") + " ".join(rest)


def _end_of_element(text: str, start: int, indent: str | None) -> int | None:
    """Where a broken element ends: by its brackets, or at the next object indented as it is."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        mark = text[token.start()]
        if mark in "[{":
            depth += token.end() - token.start()
        elif mark in "]}" and depth:
            depth -= 1
            if not depth:
                return token.end()
        elif not depth and mark != '"':
            return max(token.start(), start + 1)
        elif mark in "\r\n" and indent is not None:
            sibling = _SIBLING.match(text, token.end())
            # With no indentation, an object in a list of the row's own looks the same.
            if sibling and sibling[1] == indent and (indent or depth == 1):
                return token.start()
    return None


class _Window:
    """The text from `start` on is not yet taken, and begins on `line`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.text, self.start, self.line = "", 0, 1

    def grow(self) -> bool:
        more = self._stream.read(max(_WINDOW, len(self.text) - self.start))
        if more:
            kept = min(self.start, 80)  # for indent()
            self.text, self.start = self.text[self.start - kept :] + more, kept
        return bool(more)

    def take(self, end: int) -> str:
        taken = self.text[self.start : end]
        self.line += taken.count("\n") + taken.count("\r")
        self.line -= self.text.count("\r\n", max(self.start - 1, 0), end)
        self.start = end
        return taken

    def next_character(self) -> str:
        """Skips padding and commas. Empty at the end of the file."""
        while True:
            gap = _GAP.match(self.text, self.start)
            assert gap is not None
            self.take(gap.end())
            if self.start < len(self.text) or not self.grow():
                return self.text[self.start : self.start + 1]

    def indent(self) -> str | None:
        """What is before the next character on its line, if that is only blanks."""
        before = _LINE_END.split(self.text[max(self.start - 80, 0) : self.start])[-1]
        return None if before.strip() else before
