"""Whether replicas fit in a device's memory, and what would if they don't."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rowmill.backends.cpu.narrowing import BLOCK_PRECISIONS
from rowmill.backends.protocol import PAGE_SIZE, Network
from rowmill.engine.settings import CPU_ONLY, WIDTHS, EngineSettings
from rowmill.errors import RefusedError
from rowmill.models.adapter import adapter_bytes
from rowmill.models.architectures import build_network
from rowmill.models.config import UnsupportedModelError
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.planning.hardware import GPUS, Hardware
from rowmill.planning.measuring import free_bytes
from rowmill.planning.sizing import COMMAND_BYTES, Replica
from rowmill.planning.subject import find_network, parameters, settled, stored_source
from rowmill.planning.wording import spell_bytes
from rowmill.planning.workload import Wave, Workload, waves

log = logging.getLogger(__name__)

_GPU_CACHE_SHARE = 0.9  # of what is left, as in the torch backend
_SMALL_BATCH = 16  # each sequence in flight takes a row of logits
_USEFUL_TOKENS = 256  # a shorter context is not worth suggesting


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

    def waves(self, workload: Workload, *, limited: bool = True) -> list[Wave]:
        """Unless `limited`, as if the cache had all the room that it could use."""
        replica = self.replica
        room = replica.cache.allotment(self.cache_bytes) if limited else None
        return list(waves(workload, replica.network.shape, replica.budget, room))

    def shortfall(self, tokens: int) -> str:
        """Why it does not fit, in figures."""
        least, replica = self.least(tokens), self.replica
        subject = f"{replica.settings.model} in {replica.spelled_precision}"
        if self._has_room(tokens):
            return (
                f"{subject} needs {spell_bytes(replica.cache.least_bytes(max(1, tokens)))} "
                f"of cache for {max(tokens, PAGE_SIZE):,} tokens, and the cache is limited to "
                f"{spell_bytes(self.cache_bytes)}."
            )
        cache = f"{spell_bytes(least.kv_bytes)} of cache for {tokens:,} tokens, " if tokens else ""
        workers = f" for {self.workers} workers" if self.workers > 1 else ""
        return (
            f"{subject} needs {spell_bytes(least.peak_bytes)}{workers} "
            f"({spell_bytes(least.weights_bytes)} of weights, {cache}"
            f"{spell_bytes(least.scratch_bytes + least.runtime_bytes)} to work in), "
            f"and {self.name} has {spell_bytes(self.free_bytes)} free."
        )

    def remedies(self, tokens: int) -> list[str]:
        """Changes of which each would fit, the nearest first."""
        if self._has_room(tokens):
            return [f"Use {self._cache_flag(tokens)}."]
        found = list(self._settings(tokens))
        if not found:
            found += self._smaller_model(tokens)
        return found + self._larger_gpu(tokens)

    def _has_room(self, tokens: int) -> bool:
        return self.replica.cache.longest(self.room_bytes) >= max(1, tokens)

    def _cache_flag(self, tokens: int) -> str:
        needed = self.replica.cache.least_bytes(max(1, tokens), 10**6)
        return f"--cache-memory {needed // 10**6}MB"

    def _remedy(self, change: str, tokens: int) -> str:
        cache = "" if self.fits(tokens) else f" with {self._cache_flag(tokens)}"
        return f"{change}{cache}, which needs {spell_bytes(self.least(tokens).peak_bytes)}."

    def _narrower(self, *, int4: bool = True) -> list["Site"]:
        """Itself, then at each width below its own that its backend has."""
        sixteen = ["float16"] if self.replica.on_gpu else []
        int8 = [] if self.replica.settings.backend == "transformers" else ["int8"]
        names = sixteen + int8 + (["int4"] if int4 and self.replica.has_int4 else [])
        width = WIDTHS[self.replica.precision]
        return [self, *(self.at(name) for name in names if WIDTHS[name] < width)]

    def _settings(self, tokens: int) -> Iterator[str]:
        fewer = (replace(self, workers=count) for count in range(self.workers - 1, 0, -1))
        if site := next((site for site in fewer if site._has_room(tokens)), None):
            devices = " ".join([self.replica.settings.device] * site.workers)
            on_ray = f"Use fewer --workers or more --threads, so that a node gets {site.workers}"
            change = on_ray if self.replica.settings.neighbours else f"Use --devices {devices}"
            yield site._remedy(change, tokens)
        settings = replace(self.replica.settings, batch_size=_SMALL_BATCH)
        site = replace(self, replica=replace(self.replica, settings=settings))
        if site._has_room(tokens):
            yield site._remedy(f"Use --batch-size {_SMALL_BATCH}", tokens)
        sites = replace(self, workers=1)._narrower()
        alone = "" if self.workers == 1 else " on one worker"
        if site := next((site for site in sites[1:] if site._has_room(tokens)), None):
            remedy = site._remedy(f"Use --precision {site.replica.precision}{alone}", tokens)
            yield " ".join([remedy, *site.replica.cautions])
        for site in (sites[0], sites[0]._narrower(int4=False)[-1]):
            if _USEFUL_TOKENS <= (most := site.longest) < tokens:
                change = "" if site is sites[0] else f" with --precision {site.replica.precision}"
                yield f"Keep a prompt and its output within {most:,} tokens{change}{alone}."
                break

    def _smaller_model(self, tokens: int) -> list[str]:
        networks = {name: build_network(config) for name, config in KNOWN_CONFIGS.items()}
        if not self.replica.network.shape.causal:  # none of those can stand in for an encoder
            networks = {}
        for name in sorted(networks, key=lambda name: -parameters(networks[name])):
            if networks[name].shape.context < tokens or name.startswith("gpt2"):
                continue
            replica = Replica(networks[name], self.replica.settings)
            replica = replica.at("int8") if replica.precision in BLOCK_PRECISIONS else replica
            large = not replica.at("int4").cautions
            for site in Site(self.name, self.free_bytes, replica)._narrower(int4=large):
                if site._has_room(tokens):
                    change = f"Use a smaller model, such as {name} in {site.replica.precision}"
                    return [site._remedy(change, tokens)]
        return ["Use a smaller model, or free some memory."]

    def _larger_gpu(self, tokens: int) -> list[str]:
        plain = replace(self.replica.settings, precision=None, backend=None, cache_memory=None)
        for gpu in GPUS.values():
            for site in named_site(self.replica.network, plain, gpu)._narrower():
                if site.fits(tokens) and not (
                    self.replica.on_gpu and site.free_bytes <= self.free_bytes
                ):
                    change = f"Run it in {site.replica.precision} on one {gpu.name}"
                    return [site._remedy(f"{change} ({spell_bytes(gpu.memory_bytes)})", tokens)]
        return []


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


def refuse_unless_fits(settings: EngineSettings, devices: Sequence[str], tokens: int) -> None:
    try:
        network = find_network(settings.model)
    except UnsupportedModelError:  # the loader says what can run it
        log.info("The memory that %s needs cannot be told from its config.", settings.model)
        return
    tokens = min(tokens, network.shape.context)
    unmerged = sum(map(adapter_bytes, settings.adapters.values()))
    for site in local_sites(network, settings, devices):
        site = replace(site, adapter_bytes=unmerged)
        if not site.fits(tokens):
            raise RefusedError("\n  ".join([site.shortfall(tokens), *site.remedies(tokens)]))
        room = site.room_bytes
        if (settings.cache_memory or 0) > room and not site.replica.on_gpu:  # a GPU warns at load
            excess = (
                f"--cache-memory is {spell_bytes(settings.cache_memory or 0)}, and beside the "
                f"model {site.name} has room for {spell_bytes(room)} a worker"
            )
            if settings.use == "server":  # a server's cache grows to the limit
                raise RefusedError(f"{excess}. Use --cache-memory {room // 10**6}MB or less.")
            log.warning("%s. Rows that need more than that will make it swap.", excess)
