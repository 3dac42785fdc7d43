"""Several files as one input: each row of a table, and a row for each document."""

import logging
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import xxhash

from rowmill.errors import RefusedError, RowmillError
from rowmill.formats.content import needing_room, temporary_file
from rowmill.formats.jsonl import row_json
from rowmill.formats.protocol import OpenedFile, ReadOptions, Source
from rowmill.formats.row import Row, folded, unused_name
from rowmill.formats.source import FileSource, format_of
from rowmill.jobs.files import own_files
from rowmill.jobs.inputs import InputFile, find_files, real_name
from rowmill.jobs.progress import ProgressBar
from rowmill.jobs.survey import KEPT_NAMES
from rowmill.jobs.wording import count, printable
from rowmill.options import Options
from rowmill.paths import expanded

log = logging.getLogger(__name__)

_KEPT_NOTES = 30
_PARTS = attrgetter(*(field.name for field in fields(Row)))


@contextmanager
def open_joined(
    names: Sequence[str], reading: ReadOptions, options: Options, target: Path | None
) -> Iterator[Source]:
    name = names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)
    files = _files(names, options, target)
    with temporary_file(name) as spool:
        yield JoinedSource(name, files, reading, options, spool)


class JoinedSource(Source):
    """Each file is read once, into a temporary one: a job makes several passes, and a PDF is slow.

    So a file that changes during the job changes nothing, and only one is open at a time.
    """

    format = "files"

    def __init__(
        self,
        name: str,
        files: Sequence[InputFile],
        reading: ReadOptions,
        options: Options,
        spool: IO[bytes],
    ) -> None:
        self.name, self._spool = name, spool
        self._reading = replace(reading, shared=True)
        self._headings: dict[str, str] = {}
        self._spellings: dict[str, str] = {}  # the first of each column, by its folded name
        self._field = options.output_prefix + "source"
        self._has_field: str | None = None  # the first file with a column of that name
        self._notes: list[str] = []
        self._kinds: set[tuple[bool, str | None]] = set()  # whether a Batch file; the delimiter
        self._contents, self._names = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._documents = self._more_notes = 0
        with needing_room(name):
            spool.writelines(map(pickle.dumps, islice(self._read(files), options.limit)))
            spool.flush()
        self._end = self._spool.tell()
        field = unused_name(self._field, self._headings)
        if self._has_field:
            log.warning(
                '%s has a column "%s", so the files\' names go in "%s". If it is the output of '
                "another job, move it away.",
                *(printable(self._has_field, 500), self._field, field),
            )
        if self._documents:
            self._note(f"{count(self._documents, 'document')}: each is one row, with its text.")
        self.own_fields, self.documents = (field,), self._documents > 0
        self.openai_batch = self._kinds == {(True, None)}
        delimiter = ";" if {mark for _, mark in self._kinds} - {None} == {";"} else None
        self.opened = OpenedFile(self._rows, self._headings | {field: field}, delimiter)

    def identity(self) -> dict[str, Any]:
        """The files may move, unless the prompt holds their names."""
        named = folded(self.own_fields[0]) in map(folded, self._reading.needs)
        return {"input": self._contents.hexdigest() + self._names.hexdigest() * named}

    @property
    def notes(self) -> list[str]:
        return self._notes + [f"And {self._more_notes:,} more notes."] * bool(self._more_notes)

    def _rows(self) -> Iterator[Row]:
        position, [field] = 0, self.own_fields
        while position < self._end:
            self._spool.seek(position)
            name, *parts = pickle.load(self._spool)
            row, position = Row(*parts), self._spool.tell()
            if isinstance(row.stored, str):
                row.stored = row_json(row, {field: name})
            row.fields[field] = name
            yield row

    def _read(self, files: Sequence[InputFile]) -> Iterator[tuple[Any, ...]]:
        """Each row as a tuple, which pickles several times as fast."""
        with ProgressBar(len(files), unit="files") as progress:
            for file in files:
                self._names.update(ascii(file.name).encode())
                for row in self._rows_of(file):
                    if not row.fields.keys() <= self._headings.keys():
                        renamed = self._join({key: key for key in row.fields})
                        cells = row.fields, row.stored, row.shown
                        row.fields, row.stored, row.shown = (_renamed(c, renamed) for c in cells)
                    if self._field in self._headings:
                        self._has_field = self._has_field or file.name
                    yield file.name, *_PARTS(row)
                progress.advance(1)

    def _rows_of(self, file: InputFile) -> Iterator[Row]:
        place, problem = printable(file.name, 500), file.problem
        is_table = format_of(Path(file.name)) not in (None, "txt")
        is_table |= file.name == "-" or file.name.lower().endswith((".xls", ".xlsb", ".ods"))
        try:
            if problem is None and (is_table or self._reading.format):
                yield from self._table(file.name, place)
            elif problem is None:
                from rowmill.formats.documents.reading import read_document

                text = read_document(file.name, self._reading.encoding).text.strip()
                self._contents.update(ascii(text).encode())
                self._documents += 1
                yield Row(1, {"text": text}, place=place)
        except RowmillError as error:
            problem = re.sub(f"^{re.escape(file.name)} ", "It ", str(error))
        if problem is not None:
            self._contents.update(b"unreadable")
            yield Row(1, {}, problem, place=place)

    def _table(self, name: str, place: str) -> Iterator[Row]:
        with FileSource(name, self._reading) as source:
            self._contents.update(ascii(source.identity()).encode())
            self._kinds.add((source.openai_batch, source.opened.delimiter))
            self.wants_mark |= source.wants_mark
            self._join(source.opened.headings)
            empty = True
            for row in source:
                empty, row.place = False, f"{place}, {source.unit} {row.line}"
                if source.opened.dates_from_1904:  # the output counts its days from 1900
                    row.stored = None
                yield row
            for note in source.notes + [f"{place} has no rows."] * empty:
                self._note(note)

    def _join(self, headings: Mapping[str, str]) -> dict[str, str]:
        """Adds the new columns. Gives those that came earlier in another case or spacing."""
        renamed, taken = {}, set(headings)
        for key, text in headings.items():
            if key in self._headings:
                continue
            if (first := self._spellings.get(folded(key), key)) not in taken:
                renamed[key] = first
                taken.add(first)
            elif len(self._headings) < KEPT_NAMES or key.startswith(self._field):
                self._headings[key] = text
                self._spellings.setdefault(folded(key), key)
        return renamed

    def _note(self, note: str) -> None:
        if len(self._notes) < _KEPT_NOTES:
            self._notes.append(note)
        else:
            self._more_notes += 1


def _renamed(cells: Any, names: Mapping[str, str]) -> Any:
    """A JSON row's stored text keeps its own spelling."""
    return {names.get(k, k): v for k, v in cells.items()} if isinstance(cells, dict) else cells


def _files(names: Sequence[str], options: Options, target: Path | None) -> list[InputFile]:
    """The files to read, less the job's own.

    A shell's *.csv also names the last run's output, which is left out. Any other file that is both
    named as an input and about to be replaced is refused.
    """
    own, files = set(map(real_name, own_files(options, target))), []
    replaced = {real_name(expanded(path)) for path in (target, options.report) if path}
    for key, file in find_files(names).items():
        if key in replaced and not _is_result(file.name):
            if file.named:
                raise RefusedError(f"{file.name} is an input. Give the output another name.")
            log.warning("%s is not read: this job will replace it.", file.name)
        elif key not in own:
            files.append(file)
    return files


def _is_result(name: str) -> bool:
    """An output has an error field, and a report counts those."""
    with suppress(RowmillError), FileSource(name, ReadOptions()) as source:
        first = next(iter(source), None)
        return first is None or any(key.endswith(("error", "failed_rows")) for key in first.fields)
    return False
