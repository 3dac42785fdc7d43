"""The header of a table: which row it is, and what its columns are called."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.notes import Notes
from rowmill.formats.row import spellings, unused_name
from rowmill.formats.values import cell_text

SAMPLE_ROWS = 100


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


@dataclass(slots=True)
class Record:
    """A row before its cells have names."""

    line: int
    cells: list[Any]
    problem: str | None = None
    stored: Any = None

    @property
    def filled(self) -> int:
        return sum(not is_blank(cell) for cell in self.cells)

    @property
    def span(self) -> int:
        """Up to the last cell that is not blank."""
        return max((i for i, cell in enumerate(self.cells, 1) if not is_blank(cell)), default=0)

    def matches(self, needs: Sequence[str]) -> int:
        names = [cell_text(cell) for cell in self.cells]
        return sum(bool(spellings(need, names)) for need in needs)


def likely_header(sample: Sequence[Record], needs: Sequence[str]) -> Record | None:
    """The first row that names the most needed fields and is as wide as the table."""
    rows = [record for record in sample if record.span]
    if not rows:
        return None
    spans = Counter(record.span for record in rows)
    usual = max(spans, key=lambda span: (spans[span], span))
    matches = [record.matches(needs) for record in rows]
    if best := max(matches):
        named = [record for record, count in zip(rows, matches, strict=True) if count == best]
        return next((record for record in named if record.span >= usual), named[0])
    wide = (record for record in rows if record.filled > 1 and 2 * record.span > usual)
    return next(wide, rows[0]) if usual > 1 else rows[0]


def check_rows_above(
    name: str, header: Record, sample: Sequence[Record], notes: Notes, *, guessed: bool
) -> None:
    """A title is skipped aloud. A guess that would skip what looks like data is refused."""
    above = [record for record in sample if record.line < header.line and record.span]
    if not above:
        return
    unit = notes.unit
    if guessed and above[-1].line == header.line - 1 and above[-1].filled >= header.filled:
        raise RefusedError(
            f"{name}: {unit} {header.line} looks like the header, but so does {unit} "
            f"{above[0].line}. Say which it is, as with --header-row {header.line}."
        )
    way_out = " If that is not the header, use --header-row." if guessed else ""
    for record in above:
        notes.at(record.line, f"above the header on {unit} {header.line}, so skipped.{way_out}")


class Columns:
    """A field is named by its heading as spelled, or else column_3 if blank, or a_2 if repeated."""

    def __init__(self, name: str, cells: Sequence[Any], needs: Sequence[str], notes: Notes) -> None:
        if len(cells) > limits.COLUMNS:
            raise RefusedError(f"{name} has more than the limit of {limits.COLUMNS:,} columns.")
        texts = [cell_text(cell) for cell in cells]
        for need in needs:
            found = [text for text in texts if text == need] or spellings(need, texts)
            if len(found) > 1:
                raise RefusedError(
                    f'{name} has {len(found)} columns that could be "{need}". Rename all but one.'
                )
        self._taken = set(texts)
        self._unnamed = [index for index, text in enumerate(texts) if not text.strip()]
        self.keys: list[str] = []
        self.headings: dict[str, str] = {}
        repeats: Counter[str] = Counter()
        for text in texts:
            key = text
            if not text.strip():
                key = self._new_key(f"column_{len(self.keys) + 1}")
            elif text in self.headings:
                repeats[text] += 1
                key = self._new_key(f"{text}_{repeats[text] + 1}")
            self.keys.append(key)
            self.headings[key] = text
        if repeats:
            listed = ", ".join(f'"{text[:50]}"' for text in list(repeats)[:5])
            notes.add(f"headings repeat ({listed}), so the later fields end in _2, _3 and so on.")

    def fields(self, cells: Sequence[Any]) -> dict[str, Any]:
        """A column with no heading counts only where it has a value."""
        while len(self.keys) < len(cells):
            self._unnamed.append(len(self.keys))
            self.keys.append(self._new_key(f"column_{len(self.keys) + 1}"))
        fields = dict(zip(self.keys, cells, strict=False))
        for index in self._unnamed:
            if index >= len(cells):
                break
            if is_blank(cells[index]):
                del fields[self.keys[index]]
        return fields

    def _new_key(self, name: str) -> str:
        key = unused_name(name, self._taken)
        self._taken.add(key)
        return key
