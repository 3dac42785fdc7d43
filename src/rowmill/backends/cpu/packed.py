"""The cache of packed weights: one file for each checkpoint, which every worker maps."""

import contextlib
import logging
import mmap
import sys
from pathlib import Path

import numpy as np
import xxhash

from rowmill.backends.cpu.contents import Contents, Packed
from rowmill.backends.cpu.eviction import make_room, mark_used
from rowmill.backends.cpu.formats import formats_of
from rowmill.backends.cpu.narrowing import BLOCK_PRECISIONS
from rowmill.backends.cpu.packing import Bytes, aligned_bytes
from rowmill.backends.protocol import Network
from rowmill.backends.weights import Weight, WeightSource
from rowmill.folders import cache_folder

log = logging.getLogger(__name__)

FORMAT = 5  # raise it whenever the same checkpoint would pack to other bytes
_CHECKSUM_BYTES = 16  # at the end: of the file's name, and of all that comes before
_HUGE_PAGE = 2**21  # written in these, a file is cached in them, and can be mapped in them


def packed_path(network: Network, source: WeightSource, precision: str) -> Path:
    key = xxhash.xxh3_128_hexdigest(f"{source.key} {list(network.weights)}".encode())
    blocks = f"{precision}-" if precision in BLOCK_PRECISIONS else ""
    name = f"{key}-{blocks}{formats_of(network, precision).name}-v{FORMAT}.bin"
    return cache_folder() / "weights" / name


def open_packed(network: Network, source: WeightSource, precision: str) -> dict[Weight, Packed]:
    path = packed_path(network, source, precision)
    contents = Contents.of(network, precision, source)
    if views := _mapped(path, contents):
        mark_used(path)
        return views

    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if views := _mapped(path, contents):  # another process has just made it
                return views
            if path.exists():
                log.warning("The packed weights in %s are damaged. Packing them again.", path)
            else:
                log.info("Packing the weights as %s, once, into %s.", precision, path.parent)
            make_room(path, contents.size)
            _write(path, contents, source)
            return contents.views(_map(path))
    except OSError as error:
        log.warning(
            "The packed weights cannot be kept in %s (%s), so each start and each worker packs its "
            "own. Set ROWMILL_CACHE_DIR to a folder with %d MB free.",
            path.parent,
            error.strerror,
            contents.size // 10**6 + 1,
        )
    return pack_in_memory(contents, source)


def pack_in_memory(contents: Contents, source: WeightSource) -> dict[Weight, Packed]:
    data, at = aligned_bytes(contents.size), 0
    for array in contents.pack(source):
        data[at : at + array.nbytes] = array.ravel().view(np.uint8)
        at += array.nbytes
    return contents.views(data)


def _mapped(path: Path, contents: Contents) -> dict[Weight, Packed] | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        if path.stat().st_size == contents.size + _CHECKSUM_BYTES:
            data, checksum = _map(path), xxhash.xxh3_128(path.name.encode())
            checksum.update(data[: contents.size].data)
            if data[contents.size :].tobytes() == checksum.digest():
                return contents.views(data)
    return None


def _write(path: Path, contents: Contents, source: WeightSource) -> None:
    """No fsync: the checksum catches a file that a power cut left short."""
    partial, checksum = path.with_suffix(".partial"), xxhash.xxh3_128(path.name.encode())
    pending = bytearray()
    try:
        with partial.open("wb") as file:
            for array in contents.pack(source):
                checksum.update(array.data)
                pending += array.data
                if whole := len(pending) - len(pending) % _HUGE_PAGE:
                    file.write(pending[:whole])
                    del pending[:whole]
            file.write(pending + checksum.digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _map(path: Path) -> Bytes:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
