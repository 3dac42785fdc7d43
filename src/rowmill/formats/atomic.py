"""A file that appears whole or not at all."""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    path = path.resolve()  # A link stays a link.
    stem = f".{path.name[:50]}.{_tag(path.name)}"
    _remove_leftovers(path.parent, stem)
    partial = path.with_name(f"{stem}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb", buffering=1 << 18) as file:
            # Before any row is in it: the file that it replaces may be private.
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    _sync_folder(path.parent)


def _tag(name: str) -> str:
    """Tells apart long names that begin alike. The whole name might not fit."""
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def _remove_leftovers(folder: Path, stem: str) -> None:
    """Of a run that was killed while it wrote."""
    pattern = re.compile(re.escape(stem) + r"\.[0-9a-f]{8}\.partial")
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if pattern.fullmatch(entry.name):
                entry.unlink()


def _sync_folder(folder: Path) -> None:
    """Makes the new name outlive a power cut. Windows and some file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
