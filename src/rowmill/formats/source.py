"""An input: which format it has, and its rows."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

from rowmill.errors import RefusedError
from rowmill.extras import require
from rowmill.formats.content import Content
from rowmill.formats.decoding import DecodedText, is_noise
from rowmill.formats.json_array import holds_lines, read_array
from rowmill.formats.jsonl import PADDING, read_lines
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import OpenedFile, ReadOptions, Source
from rowmill.formats.row import Row

FORMATS = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet", "txt")
_ALIASES = {"ndjson": "jsonl", "tab": "tsv", "xlsm": "xlsx", "pq": "parquet", "text": "txt"}
_SIGNATURES = {b"PK\x03\x04": "xlsx", b"PAR1\x15": "parquet"}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or has a password. Save it as xlsx, with none",
    b"%PDF-": "a PDF, which has no rows. To put questions to a document, use rowmill ask",
    b"BZh91AY": "packed with bzip2. Unpack it, or pack it with gzip",
    b"\xfd7zXZ": "packed with xz. Unpack it, or pack it with gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or pack it with gzip",
    b"\x1f\x8b\x08": "packed twice. Unpack it first",
    b"SQLite format 3\0": "an SQLite database. Export a table as CSV",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
}


def format_of(path: Path) -> str | None:
    """By the extension, under any .gz."""
    extension = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    extension = _ALIASES.get(extension, extension)
    return extension if extension in FORMATS else None


class FileSource(Content, Source):
    def __init__(self, path: str | os.PathLike[str], options: ReadOptions) -> None:
        stated = options.format and format_of(Path(f"input.{options.format}"))
        if options.format is not None and not stated:
            raise RefusedError(f"--format {options.format} is not one of {', '.join(FORMATS)}.")
        super().__init__(path)
        self._notes = Notes(self.name)
        self._text: DecodedText | None = None
        with self.resources:
            self.opened = self._open(stated, options)
            self.openai_batch = self.format in ("jsonl", "json") and _is_batch(self.opened.rows())
            self.resources = self.resources.pop_all()
        self.unit, text = self._notes.unit, self._text
        # A workbook, or text with a mark or in another encoding, probably came from Excel.
        self.wants_mark = (
            bool(text.mark or text.encoding != "utf-8") if text else self.format == "xlsx"
        )

    def __iter__(self) -> Iterator[Row]:
        self.check_unchanged()
        with self.reporting_errors():
            yield from self.opened.rows()
        self.check_unchanged()

    @property
    def notes(self) -> list[str]:
        return self._notes.sentences()

    @property
    def reading(self) -> dict[str, str | int | None]:
        return {
            "format": self.format,
            "encoding": self._text.encoding if self._text else None,
            "delimiter": self.opened.delimiter,
            "header_row": self.opened.header_row,
            "sheet": self.opened.sheet,
        }

    def identity(self) -> dict[str, Any]:
        return {"input": self.digest()} | {k: v for k, v in self.reading.items() if v is not None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, stated: str | None, options: ReadOptions) -> OpenedFile:
        notes, start = self._notes, self.start(4096)
        named = stated or (format_of(self.path) if self.path else None)
        for signature, what in _UNREADABLE.items():
            if start.startswith(signature):
                raise RefusedError(f"{self.name} is {what}.")
        binary = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
        if binary and named not in (None, binary):
            if stated:
                raise RefusedError(f"{self.name} is not {stated}. Leave out --format.")
            notes.add(f"read as {binary}, whatever its extension says.")
        if not binary and named in ("xlsx", "parquet"):
            cause = "is empty" if not self.size else f"is not a real {named} file"
            raise RefusedError(
                f"{self.name} {cause}. Save it again or, if it is text, use --format csv or jsonl."
            )
        if binary:
            self.format, notes.unit = binary, "row"
            self._refuse_idle_flags(options)
            if binary == "xlsx":
                from rowmill.formats.xlsx.reader import open_workbook

                return open_workbook(self, options, notes)
            require("pyarrow.parquet", extra="parquet", purpose=f"Reading {self.name}")
            from rowmill.formats.parquet import open_parquet

            return open_parquet(self, options, notes)

        if not (stated or options.encoding) and is_noise(start):
            raise RefusedError(
                f"{self.name} does not look like text. rowmill reads {', '.join(FORMATS)}. "
                "If it is one of them, say which with --format."
            )
        self._text = text = DecodedText(self, options.encoding, notes)
        self.format = stated or self._text_format(text, named, options)
        self._refuse_idle_flags(options)
        if self.format in ("csv", "tsv"):
            from rowmill.formats.csv.reader import open_delimited

            return open_delimited(text, self.format, options, notes)
        if self.format == "txt":
            field = options.needs[0] if len(options.needs) == 1 else "text"
            return OpenedFile(partial(read_lines, text, notes, field), {field: field})
        rows = partial(read_lines if self.format == "jsonl" else read_array, text, notes)
        guessed = named == "json" and not stated and text.head.lstrip(PADDING).startswith("{")
        if guessed and options.needs and _holds_columns(rows()):
            raise RefusedError(
                f"{self.name} is one object that holds lists or objects, not a list of rows. Save "
                'the rows as an array (in pandas, orient="records"), or use --format '
                f"{self.format} if it is one row."
            )
        return OpenedFile(rows)

    def _text_format(self, text: DecodedText, named: str | None, options: ReadOptions) -> str:
        if named in ("csv", "tsv"):
            return named
        if named in ("jsonl", "json"):
            return "jsonl" if holds_lines(text.head, expected=named == "jsonl") else "json"
        if options.delimiter is not None or options.header_row is not None:
            return "csv"
        start = text.head.lstrip(PADDING)
        if re.match(r'\{\s*"|\[\s*\{\s*"' if named else r'\{\s*["}]|\[\s*[{\]]|$', start):
            kind = "jsonl" if holds_lines(text.head, expected=True) else "json"
            if named:
                self._notes.add(f"read as {kind}. For a row a line, use --format txt.")
            return kind
        from rowmill.formats.csv.sniffing import looks_like_table

        if looks_like_table(text, options, one_column=not named):
            self._notes.add("read as a table with a header. For a row a line, use --format txt.")
            return "csv"
        if not named:
            self._notes.add("read as plain text, a row a line. If it is not, use --format.")
        return "txt"

    def _refuse_idle_flags(self, options: ReadOptions) -> None:
        for flag, value, formats in (
            ("--encoding", options.encoding, ("jsonl", "json", "csv", "tsv", "txt")),
            ("--delimiter", options.delimiter, ("csv", "tsv")),
            ("--header-row", options.header_row, ("csv", "tsv", "xlsx")),
            ("--sheet", options.sheet, ("xlsx",)),
        ):
            if value is not None and self.format not in formats and not options.shared:
                raise RefusedError(
                    f"{flag} means nothing for {self.name}, which is {self.format}. Leave it out."
                )


def _holds_columns(rows: Iterator[Row]) -> bool:
    """One object of lists or objects, as pandas writes by default or as an API wraps its rows."""
    first = list(itertools.islice(rows, 2))
    values = list(first[0].fields.values()) if len(first) == 1 else []
    return bool(values) and all(isinstance(value, dict | list) for value in values)


def _is_batch(rows: Iterator[Row]) -> bool:
    """Most of the first rows decide, so that one bad request does not."""
    first = [_is_request(row) for row in itertools.islice(rows, 20) if row.problem is None]
    return any(first) and 2 * sum(first) >= len(first)


def _is_request(row: Row) -> bool:
    fields = row.fields
    if "custom_id" in fields and "method" in fields and "url" in fields:
        return True
    addressed = "custom_id" in fields or str(fields.get("url")).startswith("/v1/")
    return addressed and isinstance(fields.get("body"), dict)


def open_source(
    path: str | os.PathLike[str], needs: Iterable[str] = (), **flags: Any
) -> FileSource:
    """`-` is standard input. The other arguments are those of ReadOptions."""
    return FileSource(path, ReadOptions(tuple(needs), **flags))
