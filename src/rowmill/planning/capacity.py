"""The memory that the replicas on a device take, and the cache that is left for them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowmill.backends.protocol import Network
from rowmill.engine.settings import CPU_ONLY, EngineSettings
from rowmill.errors import RefusedError
from rowmill.planning.hardware import GPUS, Hardware
from rowmill.planning.measuring import free_bytes
from rowmill.planning.sizing import COMMAND_BYTES, Replica
from rowmill.planning.subject import settled, stored_source
from rowmill.planning.workload import Wave, Workload, waves

_GPU_CACHE_SHARE = 0.9  # of what is left, as in the torch backend


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    kv_bytes: int
    scratch_bytes: int
    runtime_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.scratch_bytes + self.runtime_bytes


@dataclass(frozen=True)
class Site:
    """One pool of memory and the workers in it. Several GPUs are several sites, never a sum."""

    name: str
    free_bytes: int
    replica: Replica
    workers: int = 1
    adapter_bytes: int = 0  # that each worker holds unmerged

    def at(self, precision: str) -> "Site":
        return replace(self, replica=self.replica.at(precision))

    def footprint(self, cache_bytes: int, step_tokens: int, sequences: int) -> Footprint:
        """With that much cache, and steps of that size, on each worker."""
        replica, workers = self.replica, self.workers
        weights = replica.weights_bytes * (1 if replica.mapped else workers)
        return Footprint(
            weights + workers * self.adapter_bytes,
            workers * cache_bytes,
            workers * replica.scratch_bytes(step_tokens, sequences),
            workers * replica.runtime_bytes + (0 if replica.on_gpu else COMMAND_BYTES),
        )

    def least(self, tokens: int) -> Footprint:
        """An engine that is short of pages admits fewer rows, down to one of `tokens` tokens."""
        budget, cache_bytes = self.replica.budget, self.replica.cache.least_bytes(tokens)
        return self.footprint(cache_bytes, budget.step_tokens, budget.sequences)

    @property
    def room_bytes(self) -> int:
        """The cache that each worker could have."""
        left = self.free_bytes - self.least(0).peak_bytes
        left = int(left * _GPU_CACHE_SHARE) if self.replica.on_gpu else left
        return max(0, left // self.workers)

    @property
    def cache_bytes(self) -> int:
        """The cache that each worker may have. On a CPU, by default, half of what weights leave."""
        limit = self.replica.settings.cache_memory
        if limit is None and not self.replica.on_gpu:
            limit = max(1, (self.free_bytes - self.replica.weights_bytes) // 2)
        return min(self.room_bytes, limit or self.free_bytes)

    @property
    def longest(self) -> int:
        """The most tokens of one sequence that fit."""
        return self.replica.cache.longest(self.cache_bytes)

    def fits(self, tokens: int) -> bool:
        return self.longest >= max(1, tokens)

    def has_room(self, tokens: int) -> bool:
        """Whether it would fit if the cache's limit were raised."""
        return self.replica.cache.longest(self.room_bytes) >= max(1, tokens)

    def waves(self, workload: Workload, *, limited: bool = True) -> list[Wave]:
        """Unless `limited`, as if the cache had all the room that it could use."""
        replica = self.replica
        room = replica.cache.allotment(self.cache_bytes) if limited else None
        return list(waves(workload, replica.network.shape, replica.budget, room))


def named_site(network: Network, settings: EngineSettings, gpu: Hardware) -> Site:
    if settings.backend in ("cpu", "reference"):
        raise RefusedError(f"The {settings.backend} backend cannot run on a GPU. Use torch.")
    if settings.precision in CPU_ONLY:
        raise RefusedError(f"Only the cpu backend has {settings.precision}. On a GPU, use int8.")
    if settings.precision == "bfloat16" and gpu.precision != "bfloat16":
        raise RefusedError(f"The {gpu.name} has no bfloat16. Use --precision {gpu.precision}.")
    settings = replace(
        settings,
        device="cuda:0",
        backend=settings.backend or "torch",
        precision=settings.precision or gpu.precision,
    )
    name = f"the {gpu.name}" if gpu.name in GPUS else gpu.name
    return Site(name, gpu.memory_bytes, Replica(network, settings))


def local_sites(network: Network, settings: EngineSettings, devices: Sequence[str]) -> list[Site]:
    source = stored_source(settings, network)
    return [
        Site(
            "this machine" if device == "cpu" else device,
            free_bytes(device),
            Replica(network, settled(replace(settings, device=device)), source),
            workers,
        )
        for device, workers in Counter(devices).items()
    ]
