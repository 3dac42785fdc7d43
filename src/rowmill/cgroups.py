"""Where Linux keeps the limits of a container or a batch job."""

import os
from collections.abc import Iterator
from pathlib import Path

V2 = ""  # stands for every controller: v2 has one tree, and names none

_ROOT = Path("/")


def own_cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each above it. Some may not exist."""
    try:
        memberships = (_ROOT / "proc/self/cgroup").read_bytes().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, name = os.fsdecode(line).split(":", 2)
        if controller in controllers.split(","):
            # A container sees its own group at the mount's top, whatever its name on the host.
            mount, group = _ROOT / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))
