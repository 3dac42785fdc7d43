"""What a reader or writer did that the user should hear of, in bounded memory."""

from collections.abc import Sequence

BLANK = "blank, so skipped."
ESCAPED = "broken Unicode is written as escapes such as \\udcff."
_LISTED = 5


def spell_places(unit: str, places: Sequence[int], total: int = 0) -> str:
    """As in "lines 2, 7 and 40 more". `total` counts those that are not listed too."""
    more = f" and {total - len(places):,} more" if total > len(places) else ""
    return f"{unit}{'s' * (len(places) > 1)} {', '.join(map(str, places))}{more}"


def visible(text: str) -> str:
    """Safe to print: a heading or a sheet's name may hold terminal controls."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Notes:
    def __init__(self, name: str, unit: str = "line") -> None:
        self._name = name
        self.unit = unit
        self._places: dict[str, list[int]] = {}
        self._counts: dict[str, int] = {}
        self._last: dict[str, int] = {}

    def add(self, text: str) -> None:
        self._places.setdefault(text, [])

    def at(self, place: int, text: str) -> None:
        """Places come in order, so that a second pass over the file adds nothing."""
        if place > self._last.get(text, 0):
            self._last[text] = place
            self._counts[text] = self._counts.get(text, 0) + 1
            places = self._places.setdefault(text, [])
            if len(places) < _LISTED:
                places.append(place)

    def sentences(self) -> list[str]:
        return [visible(f"{self._name}{self._where(text)}: {text}") for text in self._places]

    def _where(self, text: str) -> str:
        places = self._places[text]
        return f", {spell_places(self.unit, places, self._counts[text])}" if places else ""
