"""How many workers a Ray cluster has room for, how many cores each gets, and who shares a node."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowmill.engine.settings import CPU_ONLY, EngineSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RayNode:
    cpus: int
    gpus: int


class Neighbours:
    """The workers that have yet to load, and their nodes. A loaded one shows in the free memory."""

    def __init__(self) -> None:
        self._nodes: dict[object, str | None] = {}  # None until Ray has placed it
        self._changed = threading.Condition()

    def note(self, worker: object, node: str | None = None) -> None:
        with self._changed:
            self._nodes[worker] = node
            self._changed.notify_all()

    def forget(self, worker: object) -> None:
        with self._changed:
            self._nodes.pop(worker, None)
            self._changed.notify_all()

    def beside(self, worker: object, patience: float) -> int:
        """How many others are on its node.

        Waits until this one is placed or gone, and then up to `patience` seconds for the rest.
        """
        nodes = self._nodes
        with self._changed:
            self._changed.wait_for(lambda: worker not in nodes or nodes[worker] is not None)
            self._changed.wait_for(lambda: None not in nodes.values(), patience)
            return list(nodes.values()).count(nodes[worker]) - 1 if worker in nodes else 0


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
