"""How much of the host's memory this process may still take."""

import sys
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """Free and reclaimable memory, without swap, and within a container's limit."""
    available = int(psutil.virtual_memory().available)
    if sys.platform == "linux":
        return min([available, *container_headroom(CGROUP, own_cgroup())])
    return available


def own_cgroup() -> str:
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return ""
    return next((line[4:] for line in lines if line.startswith("0::/")), "")


def container_headroom(root: Path, group: str) -> list[int]:
    """What is left under each limit: cgroup v2's on `group` and its ancestors, and v1's."""
    groups = [root / name for name in (Path(group), *Path(group).parents)]
    found = [headroom(g, "memory.max", "memory.current", "") for g in groups]
    found.append(
        headroom(root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
    )
    return [left for left in found if left is not None]


def headroom(folder: Path, limit_file: str, usage_file: str, stat_prefix: str) -> int | None:
    try:
        limit = int((folder / limit_file).read_text())
        usage = int((folder / usage_file).read_text())
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such controller, or a limit of "max"
        return None
    reclaimable = sum(
        int(stat.get(f"{stat_prefix}{age}_file", 0)) for age in ("active", "inactive")
    )
    return max(0, limit - usage + reclaimable)


def default_cache_bytes(mapped_bytes: int = 0) -> int:
    """Half of what is free: a ceiling, since pages are taken only as they are needed.

    The system counts mapped weights as free, and would evict them in silence.
    """
    return max(0, available_bytes() - mapped_bytes) // 2
