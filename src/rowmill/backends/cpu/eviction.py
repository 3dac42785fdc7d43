"""Which packed files go when a new one is made. A file's date is that of its last use."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

IDLE_DAYS = 30
MAX_BYTES = 50 * 10**9
# A file used this lately stays whatever its size, or two large models would evict each other.
SAFE_SECONDS = 3600


def mark_used(path: Path) -> None:
    with suppress(OSError):  # a folder that is shared, and read-only
        os.utime(path)


def make_room(new: Path, new_bytes: int) -> None:
    """Removes the idle files, and then the least lately used until `new` fits the limit.

    The caller holds the lock of `new`. That one stays, or a second process could take it too.
    """
    folder, files = new.parent, []
    for path in (*folder.glob("*.bin"), *folder.glob("*.partial")):
        with suppress(FileNotFoundError):  # another process has just removed it
            status = path.stat()
            files.append((time.time() - status.st_mtime, status.st_size, path))
    total, freed = new_bytes + sum(size for _, size, _ in files), 0
    for idle, size, path in sorted(files, reverse=True):
        if idle > IDLE_DAYS * 86400 or (idle > SAFE_SECONDS and total - freed > MAX_BYTES):
            with suppress(OSError):  # Windows keeps a file that some process has mapped
                path.unlink()
                freed += size
                if path.stem != new.stem:
                    path.with_suffix(".lock").unlink()
    if freed:
        log.info("Removed %d MB of packed weights that had not been used lately.", freed // 10**6)
