"""What a format's reader is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
    shared: bool = False  # the flags are for several files, so one that does not apply is no error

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


class Source(ABC):
    """A job's rows: from a file, from several, or from memory."""

    name: str
    format: str
    opened: OpenedFile
    path: Path | None = None
    unit = "row"
    openai_batch = False
    documents = False  # whether some of its rows are whole documents
    wants_mark = False  # whether CSV output gets the byte-order mark that Excel needs for UTF-8
    own_fields: tuple[str, ...] = ()  # those that rowmill has put in each row

    def __iter__(self) -> Iterator[Row]:
        """A new pass. Several may be under way at once."""
        return self.opened.rows()

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What determines the rows. Journals store it: keep its spelling."""

    @property
    def notes(self) -> list[str]:
        """Complete after one whole pass."""
        return []

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises RowmillError if a new pass might give other rows."""

    def is_at(self, path: Path) -> bool:
        """Whether `path` is its file, which no output may replace."""
        return False
