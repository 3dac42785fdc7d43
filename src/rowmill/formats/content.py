"""The bytes of an input, readable many times and by several passes at once."""

import contextlib
import gzip
import io
import os
import shutil
import stat
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import xxhash

from rowmill.errors import RefusedError, RowmillError
from rowmill.formats import limits
from rowmill.paths import expanded

CHUNK = 1 << 20


class Content:
    """Holds the file open, so that a job goes on with the same one if it is moved or replaced."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = None if os.fspath(path) == "-" else expanded(path)
        self.name = "standard input" if self.path is None else os.fspath(path)
        self._lock = threading.Lock()
        self._digest: str | None = None
        self.resources = contextlib.ExitStack()  # All that close() closes. Readers add to it.
        with self.resources:
            self._file = self._seekable()
            self._stamp = self._current_stamp()
            self.size = self._stamp[0]
            self._gzipped = self._stored().read(3) == b"\x1f\x8b\x08"
            if self._gzipped:
                self._check_gzip()
            self.resources = self.resources.pop_all()

    def open(self) -> BinaryIO:
        """A new stream of the unpacked bytes, with a position of its own."""
        if self._gzipped:
            return cast(BinaryIO, gzip.GzipFile(fileobj=self._stored(), mode="rb"))
        return self._stored()

    def start(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def digest(self) -> str:
        if self._digest is None:
            self._digest = self._hash()
        return self._digest

    def check_unchanged(self) -> None:
        with self.reporting_errors():
            stamp = self._current_stamp()
            changed = stamp != self._stamp and self._digest != self._hash()
        if changed:
            raise RowmillError(
                f"{self.name} changed while it was being read. Put it back as it was, "
                "or run the job again with --restart."
            )
        self._stamp = stamp

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RowmillError(f"Cannot read {self.name}: {error.strerror or error}.") from error

    def is_at(self, path: Path) -> bool:
        """Whether `path` is this file: under any name, or redirected to standard input."""
        if self.path is not None:
            return self.path.exists() and path.samefile(self.path)
        try:
            return os.path.samestat(os.fstat(sys.stdin.fileno()), path.stat())
        except (OSError, ValueError):
            return False

    def close(self) -> None:
        self.resources.close()

    def _stored(self) -> BinaryIO:
        return io.BufferedReader(_View(self._file, self._lock), 1 << 16)

    def _hash(self) -> str:
        hasher, stream = xxhash.xxh3_128(), self._stored()
        while chunk := stream.read(CHUNK):
            hasher.update(chunk)
        return hasher.hexdigest()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _seekable(self) -> IO[bytes]:
        try:
            if self.path is None:
                if sys.stdin is None or not hasattr(sys.stdin, "buffer"):
                    raise RefusedError("There is no standard input to read. Name a file instead.")
                return self._spooled(sys.stdin.buffer)
            if self.path.is_dir():
                raise RefusedError(f"{self.name} is a folder. Name one file in it.")
            file = self.resources.enter_context(self.path.open("rb", buffering=0))
            return file if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else self._spooled(file)
        except FileNotFoundError:
            raise RefusedError(f"There is no file {self.name}. Check its name.") from None
        except OSError as error:
            raise RefusedError(f"Cannot read {self.name}: {error.strerror or error}.") from error

    def _check_gzip(self) -> None:
        unpacked = 0
        try:
            with self.open() as stream:
                while chunk := stream.read(CHUNK):
                    unpacked += len(chunk)
                    limits.refuse_bomb(self.name, self.size, unpacked, "unpack it first")
        except (OSError, EOFError, zlib.error) as error:
            raise RefusedError(
                f"{self.name} is a damaged or incomplete gzip file ({error}). Fetch it again."
            ) from error

    def _spooled(self, stream: IO[bytes]) -> IO[bytes]:
        spool = self.resources.enter_context(temporary_file(self.name))
        with needing_room(self.name):
            shutil.copyfileobj(stream, spool, CHUNK)
            spool.flush()
        return spool


@contextlib.contextmanager
def needing_room(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusedError(
            f"Cannot copy {name} to the temporary folder {tempfile.tempdir or ''}: "
            f"{error.strerror}. Make room there, or name another folder in the variable TMPDIR."
        ) from error


@contextlib.contextmanager
def temporary_file(name: str) -> Iterator[IO[bytes]]:
    with needing_room(name):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # on a full disk, what is still buffered
            file.close()


class _View(io.RawIOBase):
    """One pass's position in the shared file. A copy of a pipe has no name to open again."""

    def __init__(self, file: IO[bytes], lock: threading.Lock) -> None:
        self._file, self._lock, self._position = file, lock, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._lock:
            self._file.seek(self._position)
            self._position = self._file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._lock:
            self._file.seek(self._position)
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
