"""Puts the pieces of text on a page in the order in which a person reads them.

A page is cut into bands, from the top. Neighbouring bands with a common gutter are columns of
prose, which are read one after the other, or a table, which is read by rows.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from rowmill.formats.documents.typography import lowered, raised, table_text

GUTTER = 0.9  # of the type's size: no space between words is as wide on several lines running
_PROSE_LINE = 20  # characters; a column of shorter lines is a table's
_MOST_DEPTH = 8  # of columns within columns
_MARKER = re.compile(r"[^\w\s]|\[.\]|\(?\w{1,3}[.)]|\d+(\.\d+)+\.")  # of a list's item


@dataclass(frozen=True, slots=True)
class TextPiece:
    """Text on one baseline, with no wide gap. `y` grows upwards."""

    text: str
    left: float
    right: float
    y: float
    size: float
    order: int  # in which it was drawn


Band = list[TextPiece]
Stretch = tuple[float, float]


def page_text(pieces: Sequence[TextPiece], depth: int = 0) -> str:
    """A blank line parts paragraphs and tables."""
    bands, blocks, start = _bands(pieces), [], 0
    plain: Band = []
    while start < len(bands):
        stop, spans = _side_by_side(bands, start)
        if stop - start < 2 and len(_lines(bands[start])) < 2:
            spans = []
        run = [piece for band in bands[start:stop] for piece in band]
        if block := _columns(run, spans, depth) if len(spans) > 1 else "":
            blocks += [_paragraphs(plain), block]
            plain = []
        else:
            plain += run
        start = stop
    return "\n\n".join(filter(None, [*blocks, _paragraphs(plain)]))


def _bands(pieces: Sequence[TextPiece]) -> list[Band]:
    bands: list[Band] = []
    floor = 0.0
    for piece in sorted(pieces, key=lambda piece: -piece.y - 0.7 * piece.size):
        if not bands or piece.y + 0.7 * piece.size < floor:
            bands.append([])
            floor = piece.y
        bands[-1].append(piece)
        floor = min(floor, piece.y - 0.1 * piece.size)
    return bands


def _covered(spans: Sequence[Stretch], band: Band) -> list[Stretch]:
    """The stretches from left to right that have text, with gutters between them."""
    least, merged = GUTTER * min(piece.size for piece in band), list[Stretch]()
    for left, right in sorted([*spans, *((piece.left, piece.right) for piece in band)]):
        if merged and left - merged[-1][1] < least:
            merged[-1] = merged[-1][0], max(merged[-1][1], right)
        else:
            merged.append((left, right))
    return merged


def _side_by_side(bands: Sequence[Band], start: int) -> tuple[int, list[Stretch]]:
    """Where the bands that share gutters with this one end, and their columns."""
    spans, stop = _covered((), bands[start]), start + 1
    while len(spans) > 1 and stop < len(bands):
        band, above = bands[stop], bands[stop - 1]
        wider, alone = _covered(spans, band), len(_covered((), band)) == 1
        gap = min(piece.y for piece in above) - max(piece.y for piece in band)
        far = gap > (2.2 if alone else 5) * max(piece.size for piece in band)
        if (
            len(wider) < 2
            or (alone and len(wider) < len(spans))
            or (far and len(wider) != len(spans))
        ):
            break
        if far and (stop == start + 1 or (alone and len(_covered((), above)) > 1)):
            break  # a running head, or what follows a table
        spans, stop = wider, stop + 1
    return stop, spans


def _columns(run: Band, spans: Sequence[Stretch], depth: int) -> str:
    rights = [right for _, right in spans]
    columns: list[Band] = [[] for _ in spans]
    for piece in run:
        columns[bisect_left(rights, piece.right)].append(piece)
    if all(_MARKER.fullmatch(piece.text) for piece in columns[0]) and len(columns) == 2:
        return ""
    prose = [at for at, column in enumerate(columns) if _is_prose(column)]
    for first, second in pairwise(prose if depth < _MOST_DEPTH else ()):
        a, b = columns[first], columns[second]
        orders = [[piece.order for piece in column] for column in (a, b)]
        drawn_apart = max(orders[0]) < min(orders[1]) or max(orders[1]) < min(orders[0])
        if drawn_apart or (_runs_on(a) and _runs_on(b)):
            # A narrow column between the two holds the second's item numbers.
            sides = [
                [p for c in part for p in c]
                for part in (columns[: first + 1], columns[first + 1 :])
            ]
            if _right_to_left(run):
                sides.reverse()
            left, right = (page_text(side, depth + 1) for side in sides)
            return left + ("\n\n" if left.endswith((".", ":")) else "\n") + right
    return _table(run, rights)


def _is_prose(column: Band) -> bool:
    widths = [sum(p.right - p.left for p in line) / line[0].size for line in _lines(column)]
    return 2 * median(widths) >= _PROSE_LINE  # a letter is about half as wide as it is high


def _runs_on(column: Band) -> bool:
    """Whether its lines are those of paragraphs, where a table's cells would each begin anew."""
    starts = [line[0].text[0] for line in _lines(column)]
    small = sum(c.isalpha() and not c.isupper() for c in starts)
    return len(starts) > 2 and 2 * small >= len(starts)


def _table(run: Band, rights: Sequence[float]) -> str:
    rows: list[list[str]] = []
    above = 0.0
    for line in _lines(run):
        parts: list[Band] = [[] for _ in rights]
        for piece in line:
            parts[bisect_left(rights, piece.right)].append(piece)
        cells, main = [_line_text(part) if part else "" for part in parts], _main(line)
        if rows and above - main.y < 1.35 * main.size and _wraps(rows[-1], cells):
            rows[-1] = [f"{a} {b}".strip() for a, b in zip(rows[-1], cells, strict=True)]
        else:
            rows.append(cells)
        above = main.y
    return table_text([row[::-1] for row in rows] if _right_to_left(run) else rows)


def _wraps(row: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether a line only continues the cells of the row above."""
    pairs = [(above, cell) for above, cell in zip(row, cells, strict=True) if cell]
    return all(" " in above and (cell[0].islower() or not cells[0]) for above, cell in pairs)


def _lines(pieces: Sequence[TextPiece]) -> list[Band]:
    """From the top, each from the left. Raised and lowered pieces belong to their line."""
    lines: list[Band] = []
    main = None
    for piece in sorted(pieces, key=lambda piece: -piece.y):
        if main is None or main.y - piece.y > 0.6 * max(main.size, piece.size):
            lines.append([])
            main = piece
        lines[-1].append(piece)
        main = _main([main, piece])
    return [sorted(line, key=lambda piece: piece.left) for line in lines]


def _main(line: Band) -> TextPiece:
    return max(line, key=lambda piece: piece.right - piece.left)


def _line_text(line: Band) -> str:
    main, text, last = max(line, key=lambda piece: (piece.size, len(piece.text))), "", None
    for piece in line[::-1] if _right_to_left(line) else line:
        gap = max(piece.left - last.right, last.left - piece.right) if last else 0
        rise, words = (piece.y - main.y) / main.size, piece.text
        attached = last is not None and gap < 0.15 * main.size
        if len(words) < 12 and (attached or piece.size < 0.85 * main.size):
            words = raised(words) if rise > 0.2 else lowered(words) if rise < -0.1 else words
        text += words if last is None or -main.size < gap < 0.15 * main.size else f" {words}"
        last = piece
    return text


def _paragraphs(pieces: Sequence[TextPiece]) -> str:
    lines = _lines(pieces)
    mains = [_main(line) for line in lines]
    steps = [(a.y - b.y) / min(a.size, b.size) for a, b in pairwise(mains)]
    usual = min(2.4, sorted(steps)[len(steps) // 4]) if steps else 0
    ends = ["\n\n" if step > 1.3 * usual else "\n" for step in steps]
    return "".join(_line_text(line) + end for line, end in zip(lines, [*ends, ""], strict=False))


def _right_to_left(pieces: Sequence[TextPiece]) -> bool:
    text = "".join(piece.text for piece in pieces)
    kinds = [] if text.isascii() else list(map(unicodedata.bidirectional, text))
    return kinds.count("R") + kinds.count("AL") > kinds.count("L")
