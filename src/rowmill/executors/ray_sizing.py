"""How many workers a Ray cluster has room for, and how many cores each gets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowmill.engine.settings import CPU_ONLY, EngineSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RayNode:
    cpus: int
    gpus: int


def divide(
    nodes: Sequence[RayNode], workers: int | None, settings: EngineSettings, kind: str | None
) -> tuple[EngineSettings, ...]:
    """One worker for each GPU, or for each group of cores. A group never spans two nodes."""
    gpus = sum(node.gpus for node in nodes)
    quantised = settings.precision in ("int8", *CPU_ONLY)
    needs_cpu = quantised or settings.backend in ("cpu", "reference")
    if kind == "cuda" or (kind is None and gpus and not needs_cpu):
        replica, room = replace(settings, device="cuda:0"), gpus  # Ray shows an actor only its own
        each = "one GPU"
    else:
        cores = [node.cpus for node in nodes if node.cpus]
        threads = settings.threads or _largest_group(cores, workers)
        replica = replace(settings, device="cpu", threads=threads)
        room, each = sum(count // threads for count in cores), f"{threads} of its CPUs"
    count = workers or max(1, room)
    log.info("Ray workers: %d, each with %s. Nodes in the cluster: %d.", count, each, len(nodes))
    if count > room:  # not refused, since a cluster may grow when it is asked for more
        log.warning("The cluster has room for %d of them. The others wait until it grows.", room)
    return (replica,) * count


def _largest_group(cores: Sequence[int], workers: int | None) -> int:
    if workers is None:  # a node each; but a small head node must not chop up the large ones
        return min((count for count in cores if 4 * count > max(cores)), default=1)
    sizes = range(max(cores, default=1), 0, -1)
    return next((size for size in sizes if sum(count // size for count in cores) >= workers), 1)
