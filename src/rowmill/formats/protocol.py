"""What each format provides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from rowmill.formats.row import Row


@dataclass(frozen=True)
class ReadOptions:
    needs: tuple[str, ...] = ()
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Layout:
    """What a reader settled, and what the output takes over from the input."""

    # Each field of a table, and its heading: a blank or repeated one gets another name.
    headings: Mapping[str, str] = field(default_factory=dict)
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    wants_mark: bool = False
    dates_from_1904: bool = False


class Reader(Protocol):
    layout: Layout

    def rows(self) -> Iterator[Row]:
        """A new pass, independent of any other."""

    def close(self) -> None: ...


class Encoder(Protocol):
    def write(self, row: Row, added: Mapping[str, Any]) -> None: ...

    def finish(self) -> None: ...
