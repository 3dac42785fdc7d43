"""Reading and converting files, for the tests of the formats."""

import io
import zipfile

import openpyxl

from rowmill.formats.output import open_writer
from rowmill.formats.source import open_source


def read(path, content=None, needs=("review",), **flags):
    """The rows, and the notes as one string. `content` is saved at `path` first."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    with open_source(path, needs, **flags) as source:
        return list(source), "\n".join(source.notes)


def fields(path, content=None, needs=("review",), **flags):
    rows, _ = read(path, content, needs, **flags)
    assert [row.problem for row in rows] == [None] * len(rows)
    return [row.fields for row in rows]


def convert(path, output, added=None, **flags):
    """Copies every row, with the same added fields. Gives the writer's notes as one string."""
    added = added or {}
    with open_source(path, **flags) as source, open_writer(output, source, added) as writer:
        for row in source:
            writer.write(row, added)
    return "\n".join(writer.notes)


def write(output, rows, added=None):
    """`added` has one dict for each row."""
    with open_writer(output) as writer:
        for row, more in zip(rows, added or [{}] * len(rows), strict=True):
            writer.write(row, more)
    return "\n".join(writer.notes)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book):
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def with_parts(book, parts):
    """The bytes of a workbook, with some of its parts replaced or added."""
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved(book))) as old,
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name, data in ({name: old.read(name) for name in old.namelist()} | parts).items():
            new.writestr(name, data)
    return buffer.getvalue()
