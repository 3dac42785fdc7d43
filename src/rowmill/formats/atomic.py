"""A file that appears whole or not at all."""

import contextlib
import glob
import os
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PAUSES = (0.05, 0.2, 0.75, 2.0)  # seconds


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    path = path.resolve()  # A link stays a link.
    # The checksum tells apart long names that begin alike. The whole name might not fit.
    stem = f".{path.name[:50]}.{zlib.crc32(os.fsencode(path.name)):08x}"
    with contextlib.suppress(OSError):
        # A run that was killed while it wrote leaves a file, and for xlsx a folder too.
        for left in path.parent.glob(f"{glob.escape(stem)}.*.partial*"):
            (shutil.rmtree if left.is_dir() else os.unlink)(left)
    partial = path.with_name(f"{stem}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb", buffering=1 << 18) as file:
            # The file that it replaces may be private, so the mode is copied before any row.
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            _sync(file.fileno())
        _replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    # This makes the new name outlive a power cut. Windows and some file systems cannot do it.
    with contextlib.suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while either is open, as each briefly is in a virus scanner or an indexer."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        try:
            partial.replace(path)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    partial.replace(path)


def _sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache. A network drive has only fsync."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
