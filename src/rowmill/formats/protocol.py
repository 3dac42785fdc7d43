"""What a format's reader is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from rowmill.errors import RefusedError
from rowmill.formats.row import Row


@dataclass(frozen=True)
class ReadOptions:
    needs: tuple[str, ...] = ()  # the fields that the job uses, which tell a header from a title
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        if (self.header_row or 0) < 0:
            raise RefusedError("--header-row counts from 1. Use 0 for a table with no header.")


@dataclass(frozen=True)
class OpenedFile:
    """The rows of an input, and the facts about it that the output takes over."""

    # Each call starts a new pass, independent of any other.
    rows: Callable[[], Iterator[Row]]
    # Each field of a table, and its heading. They differ where a heading is blank or repeated.
    headings: Mapping[str, str] = field(default_factory=dict)
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    dates_from_1904: bool = False
