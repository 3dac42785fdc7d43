"""Hashes of files' contents, cached so that a large file is read for it only once."""

import contextlib
import time
from pathlib import Path

import xxhash

from rowmill.errors import RefusedError
from rowmill.folders import cache_folder

_BLOCK_BYTES = 2**20
_CACHE_FROM_BYTES = 16 * 2**20
_CLOCK_TICK_SECONDS = 2.0  # FAT's, the coarsest: a write within one may not change the file's times
_DIGITS = 32


def file_digest(path: Path) -> str:
    """The same for equal contents, on any machine."""
    try:
        status = path.stat()
        if status.st_size < _CACHE_FROM_BYTES:
            return _hash(path)
        identity = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        note = cache_folder() / "digests" / text_digest(ascii((str(path.resolve()), identity)))
        with contextlib.suppress(OSError, ValueError):
            if len(cached := bytes.fromhex(note.read_text("ascii")).hex()) == _DIGITS:
                return cached
        settled = abs(time.time() - status.st_mtime) > _CLOCK_TICK_SECONDS
        digest = _hash(path)
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from error
    if settled:
        with contextlib.suppress(OSError):  # without a writable cache, every start hashes
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest, "ascii")
    return digest


def text_digest(*parts: str) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(parts).encode())


def _hash(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            state.update(block)
    return state.hexdigest()
