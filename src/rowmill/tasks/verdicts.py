"""Where a task's fields hold a choice among labels, and how a person's own answer is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rowmill.text.labels import match_label
from rowmill.text.template import field_text

DOUBTFUL_BELOW = 0.7  # the winning label's probability

_YES = ("true", "yes", "y", "1", "x", "t", "wahr", "vrai", "verdadero")  # as spreadsheets save it
_NO = ("false", "no", "n", "0", "f", "falsch", "faux", "falso")


@dataclass(frozen=True)
class Verdict:
    labels: tuple[str, ...]
    field: str = "predicted_label"
    probs: str | None = "label_probs"  # the field of its probabilities, if it is scored
    type: str = "choice"  # or noul, whose labels are true and false, or score

    @property
    def name(self) -> str:
        return "label" if self.field == "predicted_label" else self.field

    def predicted(self, fields: Mapping[str, Any]) -> str | None:
        if self.type == "choice":
            return fields[self.field]  # type: ignore[no-any-return]
        probs = fields[self.probs or ""]
        if probs is None and (value := fields[self.field]) is not None:  # an endpoint gave none
            return self.labels[not value if self.type == "noul" else int(value)]
        return probs and max(probs, key=probs.__getitem__)  # type: ignore[no-any-return]

    def read(self, value: object) -> str | None:
        """The label that a cell names, or else its text. None if it is empty."""
        if isinstance(value, float) and not value % 1:  # a spreadsheet's 3 may be stored as 3.0
            value = int(value)
        text = "" if value != value else field_text(value).strip()
        if not text or text in self._known:
            return text or None
        if self.type == "noul":
            word = text.casefold()
            return "true" if word in _YES else "false" if word in _NO else text
        return match_label(text, self.labels) or self._level(text) or text

    @cached_property
    def _known(self) -> frozenset[str]:
        return frozenset(self.labels)

    def _level(self, text: str) -> str | None:
        """A score's own output is the expected level, which may lie between two."""
        try:
            level = round(float(text.replace(",", ".")))
        except (ValueError, OverflowError):
            return None
        return (
            self.labels[level] if self.type == "score" and 0 <= level < len(self.labels) else None
        )
