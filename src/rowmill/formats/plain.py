"""Plain text: a row a line."""

from collections.abc import Iterator

from rowmill.formats import limits
from rowmill.formats.decoding import Text
from rowmill.formats.jsonl import BLANK
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import Layout, ReadOptions
from rowmill.formats.row import Row, too_long


class PlainReader:
    def __init__(self, text: Text, options: ReadOptions, notes: Notes) -> None:
        self._text, self._notes = text, notes
        self._field = options.needs[0] if len(options.needs) == 1 else "text"
        self.layout = Layout({self._field: self._field}, wants_mark=text.wants_mark)

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._text.lines(), 1):
            text = line.rstrip("\r\n")
            if len(text) > limits.ROW_CHARACTERS:
                yield too_long(number, text)
            elif text.strip():
                yield Row(number, {self._field: text})
            else:
                self._notes.at(number, BLANK)

    def close(self) -> None:
        pass
