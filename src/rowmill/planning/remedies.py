"""Refuses replicas that do not fit in memory: why they do not, and the settings that would."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rowmill.backends.cpu.narrowing import BLOCK_PRECISIONS
from rowmill.backends.protocol import PAGE_SIZE
from rowmill.engine.settings import WIDTHS, EngineSettings
from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.models.adapter import adapter_bytes
from rowmill.models.architectures import build_network
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.planning.capacity import Site, local_sites, named_site
from rowmill.planning.hardware import GPUS
from rowmill.planning.sizing import Replica
from rowmill.planning.subject import find_network, parameters
from rowmill.sizes import spell_bytes

log = logging.getLogger(__name__)

_SMALL_BATCH = 16  # each sequence in flight takes a row of logits
_USEFUL_TOKENS = 256  # a shorter context is not worth suggesting


def shortfall(site: Site, tokens: int) -> str:
    """Why a sequence of `tokens` does not fit, in figures."""
    least, replica = site.least(tokens), site.replica
    subject = f"{replica.settings.model} in {replica.spelled_precision}"
    if site.has_room(tokens):
        return (
            f"{subject} needs {spell_bytes(replica.cache.least_bytes(max(1, tokens)))} "
            f"of cache for {max(tokens, PAGE_SIZE):,} tokens, and the cache is limited to "
            f"{spell_bytes(site.cache_bytes)}."
        )
    cache = f"{spell_bytes(least.kv_bytes)} of cache for {tokens:,} tokens, " if tokens else ""
    workers = f" for {site.workers} workers" if site.workers > 1 else ""
    return (
        f"{subject} needs {spell_bytes(least.peak_bytes)}{workers} "
        f"({spell_bytes(least.weights_bytes)} of weights, {cache}"
        f"{spell_bytes(least.scratch_bytes + least.runtime_bytes)} to work in), "
        f"and {site.name} has {spell_bytes(site.free_bytes)} free."
    )


def remedies(site: Site, tokens: int) -> list[str]:
    """Changes of which each would fit, the nearest first."""
    if site.has_room(tokens):
        return [f"Use {_cache_flag(site, tokens)}."]
    found = list(_other_settings(site, tokens)) or [_smaller_model(site, tokens)]
    return found + _larger_gpu(site, tokens)


def _cache_flag(site: Site, tokens: int) -> str:
    needed = site.replica.cache.least_bytes(max(1, tokens), 10**6)
    return f"--cache-memory {needed // 10**6}MB"


def _remedy(change: str, changed: Site, tokens: int) -> str:
    cache = "" if changed.fits(tokens) else f" with {_cache_flag(changed, tokens)}"
    return f"{change}{cache}, which needs {spell_bytes(changed.least(tokens).peak_bytes)}."


def _narrower(site: Site, *, int4: bool = True) -> list[Site]:
    """The site, and then the same at each width below its own that its backend has."""
    replica = site.replica
    sixteen = ["float16"] if replica.on_gpu else []
    int8 = [] if replica.settings.backend == "transformers" else ["int8"]
    names = sixteen + int8 + (["int4"] if int4 and replica.has_int4 else [])
    return [site, *(site.at(name) for name in names if WIDTHS[name] < WIDTHS[replica.precision])]


def _first_with_room(sites: Iterable[Site], tokens: int) -> Site | None:
    return next((site for site in sites if site.has_room(tokens)), None)


def _other_settings(site: Site, tokens: int) -> Iterator[str]:
    settings = site.replica.settings
    fewer = (replace(site, workers=count) for count in range(site.workers - 1, 0, -1))
    if other := _first_with_room(fewer, tokens):
        devices = " ".join([settings.device] * other.workers)
        on_ray = f"Use fewer --workers or more --threads, so that a node gets {other.workers}"
        yield _remedy(on_ray if settings.neighbours else f"Use --devices {devices}", other, tokens)
    small_batch = replace(site.replica, settings=replace(settings, batch_size=_SMALL_BATCH))
    if (other := replace(site, replica=small_batch)).has_room(tokens):
        yield _remedy(f"Use --batch-size {_SMALL_BATCH}", other, tokens)
    single, alone = replace(site, workers=1), "" if site.workers == 1 else " on one worker"
    if other := _first_with_room(_narrower(single)[1:], tokens):
        remedy = _remedy(f"Use --precision {other.replica.precision}{alone}", other, tokens)
        yield " ".join([remedy, *other.replica.cautions])
    for other in (single, _narrower(single, int4=False)[-1]):
        if _USEFUL_TOKENS <= (most := other.longest) < tokens:
            change = "" if other is single else f" with --precision {other.replica.precision}"
            yield f"Keep a prompt and its output within {most:,} tokens{change}{alone}."
            break


def _smaller_model(site: Site, tokens: int) -> str:
    networks = {name: build_network(config) for name, config in KNOWN_CONFIGS.items()}
    if not site.replica.network.shape.causal:  # none of those can stand in for an encoder
        networks = {}
    for name in sorted(networks, key=lambda name: -parameters(networks[name])):
        if networks[name].shape.context < tokens or name.startswith("gpt2"):
            continue
        replica = Replica(networks[name], site.replica.settings)
        replica = replica.at("int8") if replica.precision in BLOCK_PRECISIONS else replica
        large = not replica.at("int4").cautions
        sites = _narrower(Site(site.name, site.free_bytes, replica), int4=large)
        if other := _first_with_room(sites, tokens):
            change = f"Use a smaller model, such as {name} in {other.replica.precision}"
            return _remedy(change, other, tokens)
    return "Use a smaller model, or free some memory."


def _larger_gpu(site: Site, tokens: int) -> list[str]:
    plain = replace(site.replica.settings, precision=None, backend=None, cache_memory=None)
    for gpu in GPUS.values():
        if site.replica.on_gpu and gpu.memory_bytes <= site.free_bytes:
            continue
        for other in _narrower(named_site(site.replica.network, plain, gpu)):
            if other.fits(tokens):
                change = f"Run it in {other.replica.precision} on one {gpu.name}"
                return [_remedy(f"{change} ({spell_bytes(gpu.memory_bytes)})", other, tokens)]
    return []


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
            raise RefusedError("\n  ".join([shortfall(site, tokens), *remedies(site, tokens)]))
        room = site.room_bytes
        if (settings.cache_memory or 0) > room and not site.replica.on_gpu:  # a GPU warns at load
            excess = (
                f"--cache-memory is {spell_bytes(settings.cache_memory or 0)}, and beside the "
                f"model {site.name} has room for {spell_bytes(room)} a worker"
            )
            if settings.use == "server":  # a server's cache grows to the limit
                raise RefusedError(f"{excess}. Use --cache-memory {room // 10**6}MB or less.")
            log.warning("%s. Rows that need more than that will make it swap.", excess)
