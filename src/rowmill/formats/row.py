"""One row of an input, whatever its format."""

import functools
import re
import unicodedata
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from rowmill.formats import limits

RAW = "raw"
_GAPS = re.compile(r"[\s_\-]+")
_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060]")


# Not frozen, which would triple the cost of making one.
@dataclass(slots=True)
class Row:
    line: int
    fields: dict[str, Any]
    problem: str | None = None
    # The row as its format stores it, which a writer of the same format copies.
    stored: object = None
    place: str | None = None  # for messages, where the line does not say it: "a.csv, line 3"
    shown: dict[str, str] | None = None  # cells that a spreadsheet shows otherwise, such as 7.5%

    def key(self, name: str) -> str | None:
        """The row's own spelling of a field's name, unless it has none, or several."""
        if name in self.fields:
            return name
        found = spellings(name, self.fields)
        return found[0] if len(found) == 1 else None


def unreadable(line: int, text: str, problem: str) -> Row:
    return Row(line, {RAW: text}, problem)


def too_long(line: int, text: str) -> Row:
    return unreadable(line, text[: limits.KEPT_CHARACTERS], limits.TOO_LONG)


def spellings(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that differ from `name` only in case, spacing or Unicode form."""
    wanted = folded(name[:200])
    return [other for other in names if len(other) <= 200 and folded(other) == wanted]


@functools.lru_cache(maxsize=4096)
def folded(name: str) -> str:
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", name))
    return _GAPS.sub(" ", plain.strip()).casefold()


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, or else the first of name_2, name_3... that is free."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
