"""An output: checked before the work, and written in one piece after it."""

import contextlib
import gzip
import io
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

from rowmill.console import noticing_a_closed_pipe
from rowmill.errors import RefusedError, RowmillError
from rowmill.extras import require
from rowmill.formats import limits
from rowmill.formats.atomic import atomic_file
from rowmill.formats.jsonl import joined_json, row_json
from rowmill.formats.notes import Notes
from rowmill.formats.protocol import OpenedFile, Source
from rowmill.formats.row import Row
from rowmill.formats.source import FileSource, format_of
from rowmill.formats.table import SpooledTable
from rowmill.formats.values import utf8
from rowmill.paths import target_of

Target = str | os.PathLike[str] | None
_TABLES = ("csv", "tsv", "xlsx", "parquet")
_MAX_PATH = 260
_ROOM_FOR_NAMES = 50  # beyond the output's, in the longest path beside it: xlsx's partial parts


class Writer:
    """`write_json`, where the format has one, takes a row's new fields as JSON."""

    def __init__(
        self,
        add: Callable[[Row, Mapping[str, Any]], object],
        notes: Notes,
        write_json: Callable[[Row, str], object] | None = None,
    ) -> None:
        self._add, self._notes, self.write_json = add, notes, write_json

    def write(self, row: Row | Mapping[str, Any], added: Mapping[str, Any]) -> None:
        self._add(row if isinstance(row, Row) else Row(0, dict(row)), added)

    @property
    def notes(self) -> list[str]:
        """Complete once the file is written."""
        return self._notes.sentences()


def check_output(
    output: Target,
    source: Source | None = None,
    *,
    rows: int = 0,
    fields: Iterable[str] = (),
    added: Iterable[str] = (),
) -> None:
    """Refuse now what could not be written later. `fields` are all those of the input."""
    path = target_of(output)
    kind = _format(path)
    if path is not None:
        check_place(path, source)
    if kind == "parquet":
        require("pyarrow.parquet", extra="parquet", purpose=f"Writing {path}")
    if source is not None and source.openai_batch and kind in _TABLES:
        raise RefusedError(
            f"{source.name} is an OpenAI Batch file, whose output is JSON Lines. "
            f"Name a .jsonl file in place of {path}."
        )
    fields, added = tuple(fields), tuple(added)
    if kind == "xlsx" and rows > limits.SHEET_ROWS - 1:
        raise RefusedError(
            f"A sheet holds {limits.SHEET_ROWS - 1:,} rows below its header, and the job has "
            f"{rows:,}. Write .csv, .jsonl or .parquet in place of {path}."
        )
    if kind in _TABLES and len(fields) + len(added) > limits.COLUMNS:
        raise RefusedError(
            f"The rows have {len(fields):,} different fields, and the limit for a table is "
            f"{limits.COLUMNS:,} columns in all. Write .jsonl in place of {path}."
        )
    check_names(source, fields, added, spread=kind in _TABLES)


def check_names(
    source: Source | None, fields: Iterable[str], added: Sequence[str], *, spread: bool
) -> None:
    """`spread` says that an added object becomes columns, such as parsed.size."""
    flattened = tuple(f"{name}." for name in added) if spread else ()
    if taken := [name for name in fields if name in added or name.startswith(flattened)]:
        listed = ", ".join(f'"{name}"' for name in taken[:10])
        raise RefusedError(
            f"{source.name if source else 'The input'} already has {listed}, which the output "
            "would overwrite. Give the new fields other names, as with --output-prefix new_"
        )


@contextlib.contextmanager
def open_writer(
    output: Target, source: Source | None = None, added: Iterable[str] = ()
) -> Iterator[Writer]:
    """The file appears when the block ends without an error. No output means standard output."""
    path = target_of(output)
    kind = _format(path)
    name = "standard output" if path is None else str(path)
    notes = Notes(name, "row")
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(_standard_output() if path is None else atomic_file(path))
            if name.lower().endswith(".gz"):
                packer = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
                file = stack.enter_context(io.BufferedWriter(cast(Any, packer), 1 << 16))
            if path is not None and kind in _TABLES:
                # The rows wait beside the output: the temporary folder may be small, or in memory.
                spool = stack.enter_context(tempfile.TemporaryFile(dir=path.resolve().parent))
                origin = source.opened if source else OpenedFile(lambda: iter(()))
                table = SpooledTable(spool, origin, tuple(added), notes)
                yield Writer(table.add, notes)
                _write_table(kind, file, table, source)
            elif kind == "json":
                gaps = itertools.chain(["[\n  "], itertools.repeat(",\n  "))
                yield Writer(lambda *row: file.write(utf8(next(gaps) + row_json(*row))), notes)
                file.write(b"\n]\n" if next(gaps).startswith(",") else b"[]\n")
            else:
                yield Writer(
                    lambda row, new: file.write(utf8(row_json(row, new) + "\n")),
                    notes,
                    lambda row, new: file.write(utf8(joined_json(row, new) + "\n")),
                )
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RowmillError(_cannot_write(name, error)) from error


def _write_table(kind: str, file: IO[bytes], table: SpooledTable, source: Source | None) -> None:
    if kind == "parquet":
        from rowmill.formats.parquet import write_parquet

        copies = isinstance(source, FileSource) and source.format == kind
        write_parquet(file, table, cast(FileSource, source) if copies else None)
    elif kind == "xlsx":
        from rowmill.formats.xlsx.writer import write_workbook

        write_workbook(file, table)
    else:
        from rowmill.formats.csv.writer import write_delimited

        # Where Excel saves with semicolons, it opens a file with commas as one column.
        delimiter = "\t" if kind == "tsv" else ";" if table.origin.delimiter == ";" else ","
        write_delimited(file, table, delimiter, mark=bool(source and source.wants_mark))


def _format(path: Path | None) -> str:
    if path is None:
        return "jsonl"
    if path.is_dir():
        raise RefusedError(f"{path} is a folder. Name a file, such as {path / 'results.jsonl'}.")
    kind, name = format_of(path), path.name.lower()
    packed_twice = kind in ("xlsx", "parquet") and name.endswith(".gz")
    if kind is None or kind == "txt" or packed_twice or name.endswith(".xlsm"):
        raise RefusedError(
            f"The extension of {path} is not one that rowmill writes. End it in .jsonl, .json, "
            ".csv or .tsv (each with or without .gz), .xlsx or .parquet."
        )
    return kind


def check_place(path: Path, source: Source | None, *, in_place: bool = False) -> None:
    try:
        if not (folder := path.resolve().parent).is_dir():
            raise RefusedError(f"There is no folder {path.parent} for {path.name}. Create it.")
        if exists := path.exists():
            if source is not None and source.is_at(path):
                raise RefusedError(f"{path} is the input. Give the output another name.")
            if path.is_file():
                path.open("r+b").close()
            elif not in_place:
                raise RefusedError(f"{path} is not an ordinary file. Give the output another name.")
        if not (exists and in_place):  # on Windows, tempfile would retry a refusal for hours
            length = min(len(path.name), 50) + _ROOM_FOR_NAMES
            (probe := folder / f".{os.urandom(8).hex()}.partial".ljust(length, "-")).touch()
            probe.unlink()
    except OSError as error:
        raise RefusedError(_cannot_write(str(path), error)) from error


def _cannot_write(name: str, error: OSError) -> str:
    if isinstance(error, PermissionError):
        way_out = "Close it if another program has it open, or else choose another folder"
    elif sys.platform == "win32" and len(os.path.abspath(error.filename or "")) >= _MAX_PATH:  # noqa: PTH100
        way_out = (
            f"Windows allows a path {_MAX_PATH - 1} characters, unless long paths are turned on, "
            "and the files beside an output have longer names than it. Choose a shorter folder"
        )
    else:
        way_out = "Mend that"
    return f"Cannot write {name}: {error.strerror or error}. {way_out}, and run the command again."


@contextlib.contextmanager
def _standard_output() -> Iterator[IO[bytes]]:
    """UTF-8 with LF, whatever the console's code page. A notebook's stream takes only text."""
    with noticing_a_closed_pipe():
        sys.stdout.flush()
        yield getattr(sys.stdout, "buffer", None) or cast(IO[bytes], _AsText())
        sys.stdout.flush()


class _AsText:
    def write(self, whole_lines: bytes) -> None:
        sys.stdout.write(whole_lines.decode("utf-8"))
