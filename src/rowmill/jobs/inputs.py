"""Which files several names, globs and folders stand for, in one order on every system."""

# os.path answers where pathlib raises: for a folder that may not be read, or a name such as ~$a.
# ruff: noqa: PTH111, PTH112, PTH113

import logging
import os
import re
import stat
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.jobs.wording import count, printable
from rowmill.paths import expanded

log = logging.getLogger(__name__)

MAX_FILES = 1_000_000
MAX_DEPTH = 100

_WILDCARD = re.compile(r"[*?]|\[.+\]")
# What Windows, macOS and Spark leave in a folder.
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "icon\r", "_success")


@dataclass(frozen=True, slots=True)
class InputFile:
    name: str  # as it was typed or found, with forward slashes
    named: bool = False  # by the user, or by the shell in expanding a glob
    problem: str | None = None


def is_one_file(name: str | os.PathLike[str]) -> bool:
    """Neither a folder nor a glob. A file whose own name has brackets is no glob."""
    path = os.path.expanduser(name)
    return not os.path.isdir(path) and (os.path.lexists(path) or not _WILDCARD.search(path))


def find_files(inputs: Iterable[str]) -> dict[str, InputFile]:
    """Each file once, in order, under its `real_name`."""
    found: dict[str, InputFile] = {}
    skipped: list[str] = []
    for typed in inputs:
        before = len(found), len(skipped)
        for file in _files_of(typed, skipped):
            found.setdefault(real_name(file.name), file)
            if len(found) > MAX_FILES:
                raise RefusedError(f"{typed} makes over {MAX_FILES:,} files. Split the job.")
        if before == (len(found), len(skipped)):
            log.warning("%s adds no file that is not there already.", printable(typed, 200))
    if skipped:
        listed = ", ".join(printable(name, 200) for name in skipped[:3])
        log.info("Skipped %s, such as %s.", count(len(skipped), "hidden or lock file"), listed)
    return {key: file for key, file in found.items() if not _takes_output(file.name)}


def real_name(path: str | Path) -> str:
    return os.path.normcase(os.path.realpath(path))


def _files_of(typed: str, skipped: list[str]) -> Iterator[InputFile]:
    path = expanded(typed)
    if is_one_file(path):
        if typed != "-" and not os.path.lexists(path):
            raise RefusedError(f"There is no file {typed}. Check its name. An output needs -o.")
        if path.name.startswith("~$"):  # a shell's *.xlsx takes Excel's lock file too
            skipped.append(typed)
        else:
            yield InputFile(typed if typed == "-" else _name(path), named=True)
        return
    # The longest start that exists is taken as it is spelled, brackets and all.
    root = next((each for each in (path, *path.parents) if os.path.isdir(each)), Path())
    pattern = tuple(map(_folded, path.parts[len(root.parts) :]))
    empty = True
    for file in _below(root, frozenset([pattern]), set(), skipped, 0):
        empty = False
        yield file
    if empty and pattern:
        raise RefusedError(f"No file matches {typed}. Check it. ** stands for any subfolders.")
    if empty:
        raise RefusedError(f"The folder {typed} has no file to read.")


def _below(
    folder: Path,
    patterns: frozenset[tuple[str, ...]],
    seen: set[object],
    skipped: list[str],
    depth: int,
) -> Iterator[InputFile]:
    """`patterns` has what is left of the glob, for each way to match it. An empty one takes all."""
    real = Path(real_name(folder))
    if (real, patterns) in seen:
        return
    seen.add((real, patterns))
    if depth > MAX_DEPTH:
        raise RefusedError(f"{folder} is deeper than the limit of {MAX_DEPTH} folders.")
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: _order(entry.name))
    except OSError as error:
        yield InputFile(_name(folder), problem=f"Cannot list {folder}: {error.strerror}.")
        return
    for entry in entries:
        path, name = folder / entry.name, _folded(entry.name)
        left = frozenset(rest for pattern in patterns for rest in _after(pattern, name))
        is_folder = os.path.isdir(path)
        if not (() in left or (left and is_folder)):
            continue
        if _is_hidden(entry) and not any(p and p[0][0] == name[0] == "." for p in patterns):
            skipped.append(path.as_posix())
        elif is_folder and real.is_relative_to(real_name(path)):
            log.info("%s leads back to a folder above it, so it is skipped.", printable(path, 200))
        elif is_folder:
            yield from _below(path, left, seen, skipped, depth + 1)
        elif os.path.isfile(path):
            yield InputFile(_name(path))
        else:  # a pipe would never end
            yield InputFile(_name(path), problem="It is a broken link, or no ordinary file.")


def _name(path: Path) -> str:
    """With ./ where it would pass for standard input, a home folder or a spreadsheet's formula."""
    return "./" * path.as_posix().lstrip().startswith(tuple("-~=+@")) + path.as_posix()


def _after(pattern: tuple[str, ...], name: str) -> Iterator[tuple[str, ...]]:
    """What is left of `pattern` below `name`, for each way in which it matches."""
    if not pattern:
        yield ()
    elif pattern[0] == "**":
        yield pattern
        yield from _after(pattern[1:], name)
    elif name == pattern[0] or fnmatchcase(name, pattern[0]):
        yield pattern[1:]


def _folded(name: str) -> str:
    """Windows and macOS ignore case, and macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).casefold()


def _order(name: str) -> tuple[list[str | int], str]:
    """As a file manager has it: part-2 comes before part-10."""
    pieces = re.split("([0-9]+)", _folded(name))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith((".", "~$")) or entry.name.lower() in _LITTER:
        return True
    if sys.platform == "win32":
        attributes = entry.stat(follow_symlinks=False).st_file_attributes
        return bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN)
    return False


def _takes_output(name: str) -> bool:
    """As in `rowmill run data > data/out.jsonl`, where the shell has made the file already."""
    with suppress(OSError, ValueError, AttributeError):
        status = os.fstat(sys.stdout.fileno())
        return stat.S_ISREG(status.st_mode) and os.path.samestat(status, Path(name).stat())
    return False
