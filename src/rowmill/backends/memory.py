"""How much of the host's memory this process may still take."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from rowmill.cgroups import V2, own_cgroups


@dataclass(frozen=True)
class _CgroupVersion:
    controller: str
    limit_file: str
    usage_file: str
    stat_prefix: str  # of the lines in memory.stat that include the groups below


_CGROUP_VERSIONS = (
    _CgroupVersion(V2, "memory.max", "memory.current", ""),
    _CgroupVersion("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_bytes() -> int:
    """Free and reclaimable memory, without swap, and within a container's limit."""
    available = int(psutil.virtual_memory().available)
    if sys.platform == "linux":
        return min([available, *_cgroup_headrooms()])
    return available


def default_cache_bytes(mapped_bytes: int = 0) -> int:
    """Half of what is free: a ceiling, since pages are taken only as they are needed.

    The system counts mapped weights as free, and would evict them in silence.
    """
    return max(0, available_bytes() - mapped_bytes) // 2


def states_that_fit(limit_bytes: int | None, state_bytes: int, mapped_bytes: int = 0) -> int:
    """Recurrent states in the host's memory. With no limit, they get half of the default cache."""
    limit = default_cache_bytes(mapped_bytes) // 2 if limit_bytes is None else limit_bytes
    return limit // state_bytes


def _cgroup_headrooms() -> Iterator[int]:
    """What is left under the limit of this process's cgroup and of each above it, in v2 and v1."""
    for version in _CGROUP_VERSIONS:
        for folder in own_cgroups(version.controller):
            if (left := _headroom(folder, version)) is not None:
                yield left


def _headroom(folder: Path, version: _CgroupVersion) -> int | None:
    try:
        limit = int((folder / version.limit_file).read_text())
        usage = int((folder / version.usage_file).read_text())
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group or controller, or a limit of "max"
        return None
    reclaimable = sum(
        int(stat.get(f"{version.stat_prefix}{age}_file", 0)) for age in ("active", "inactive")
    )
    return max(0, limit - usage + reclaimable)
