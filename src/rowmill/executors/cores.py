"""How many threads this machine can keep busy with arithmetic."""

import math
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rowmill.cgroups import V2, own_cgroups

_ROOT = Path("/")
_QUOTA_FILES = {V2: ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores() -> int:
    """Physical cores within this process's affinity and quota, without efficiency cores."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(_fast_cpus(os.sched_getaffinity(0)))
        limits += _quotas()
    elif sys.platform == "darwin":
        limits[0] -= _apple_efficiency_cores()
    return max(1, min(limits))


def _fast_cpus(cpus: Iterable[int]) -> int:
    """How many of them have over half the capacity of the best."""
    capacities = []
    for cpu in cpus:
        path = _ROOT / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity"
        try:
            capacities.append(int(path.read_text()))
        except (OSError, ValueError):  # the kernel takes them all to be alike
            capacities.append(1)
    return sum(2 * capacity > max(capacities) for capacity in capacities)


def _apple_efficiency_cores() -> int:
    with suppress(OSError):
        listed = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
        if level := re.search(r"^(hw\.perflevel[1-9])\.name: Efficiency$", listed, re.MULTILINE):
            return sum(map(int, re.findall(rf"{level[1]}\.physicalcpu: (\d+)", listed)))
    return 0


def _quotas() -> Iterator[int]:
    """The CPU quota, in cores, of this process's cgroup and of each above it, in v1 and v2."""
    for controller, files in _QUOTA_FILES.items():
        for folder in own_cgroups(controller):
            try:
                words = " ".join((folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
            except (OSError, ValueError):  # no such group or controller, or a quota of "max"
                continue
            if quota > 0:  # v1 writes -1 for none
                yield math.ceil(quota / period)
