"""Whether a workload fits and how long it takes, from the model's config alone."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rowmill.backends.cpu.limits import Rates
from rowmill.backends.protocol import Network
from rowmill.engine.settings import STORED, WIDTHS, EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.placement import replicas
from rowmill.planning.capacity import Footprint, Site, local_sites, named_site
from rowmill.planning.cost import CostModel, Phases
from rowmill.planning.hardware import Hardware
from rowmill.planning.measuring import measure_rates
from rowmill.planning.remedies import remedies, shortfall
from rowmill.planning.subject import active_parameters, parameters
from rowmill.planning.workload import Workload


@dataclass(frozen=True)
class MemoryEstimate:
    footprint: Footprint
    fits: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            **asdict(self.footprint),
            "peak_bytes": self.footprint.peak_bytes,
        }


@dataclass(frozen=True)
class Timing:
    phases: Phases
    rates: Rates  # of one worker
    measured: bool  # otherwise the rates are a datasheet's, and the time is a floor


@dataclass(frozen=True)
class Estimate:
    site: Site  # the one with the least room
    workers: int  # on all devices
    workload: Workload
    tokens: int  # that the cache must hold for the longest sequence
    memory: Mapping[str, MemoryEstimate]  # by precision
    timing: Timing | None
    notes: Sequence[str] = ()

    @property
    def fits(self) -> bool:
        return self.site.fits(self.tokens)

    @property
    def advice(self) -> list[str]:
        return [] if self.fits else remedies(self.site, self.tokens)

    @property
    def reason(self) -> str | None:
        """Why it does not fit."""
        return None if self.fits else shortfall(self.site, self.tokens)

    def counts(self) -> dict[str, int]:
        total, context = self.workload.total, self.site.replica.network.shape.context
        return {
            "prompts": total(lambda span: 1),
            "prompt_tokens": total(lambda span: span.tokens),
            "computed_prompt_tokens": total(lambda s: s.tokens - s.shared + s.samples - 1),
            "output_tokens": total(lambda s: s.samples * min(s.new_tokens, context - s.tokens)),
        }

    def to_json(self) -> dict[str, Any]:
        replica, timing = self.site.replica, self.timing
        return {
            "model": replica.settings.model,
            "parameters": parameters(replica.network),
            "active_parameters": active_parameters(replica.network),
            "hardware": self.site.name,
            "available_bytes": self.site.free_bytes,
            "backend": replica.settings.backend,
            "precision": replica.precision,
            "workers": self.workers,
            "context": self.tokens,
            **self.memory[replica.precision].to_json(),
            **self.counts(),
            "seconds": timing and timing.phases.whole.seconds,
            "prefill_seconds": timing and timing.phases.prefill.seconds,
            "decode_seconds": timing and timing.phases.decode.seconds,
            "bound": timing and timing.phases.whole.bound,
            "limits": timing and {**asdict(timing.rates), "measured": timing.measured},
            "precisions": {name: memory.to_json() for name, memory in self.memory.items()},
            "reason": self.reason,
            "advice": self.advice,
            "notes": list(self.notes),
        }


def make_plan(
    network: Network,
    settings: EngineSettings,
    workload: Workload,
    devices: Sequence[str] | None = None,
    hardware: Hardware | None = None,
) -> Estimate:
    """With `hardware`, each of `devices` stands for one such GPU."""
    if hardware is not None:
        sites = [named_site(network, settings, hardware)] * len(devices or ["one"])
    else:
        placed = replicas(settings, devices)
        threads = min((r.threads for r in placed if r.threads), default=None)
        sites = local_sites(network, replace(settings, threads=threads), [r.device for r in placed])
    context, workload = network.shape.context, workload.on(network.shape)
    tokens = max([workload.longest, *(span.held(context) for span in workload.spans)])
    site = min(sites, key=lambda site: site.cache_bytes // site.replica.cache.page_bytes)
    sixteen = "float16" if hardware and hardware.precision == "float16" else "bfloat16"
    own = site.replica.precision
    names = dict.fromkeys(["float32", own if WIDTHS[own] == 2 else sixteen, "int8", own])
    if site.replica.has_int4 and own != STORED:
        names["int4"] = None
    memory = {
        name: _memory(site if name == own else site.at(name), workload, tokens) for name in names
    }
    workers, notes = sum(site.workers for site in sites), site.replica.cautions
    plan = Estimate(site, workers, workload, tokens, memory, None, notes)
    try:
        return replace(plan, timing=_timing(sites, workload, tokens, hardware))
    except RefusedError as error:  # such as a backend that is not installed
        return replace(plan, notes=[*notes, f"The time cannot be told. {error}"])


def _memory(site: Site, workload: Workload, tokens: int) -> MemoryEstimate:
    if not site.fits(tokens):
        return MemoryEstimate(site.least(tokens), False)
    taken, cache, budget = site.waves(workload), site.replica.cache, site.replica.budget
    held = max(
        cache.sequence_bytes(tokens),
        *(cache.held_bytes(wave.pages, wave.windowed_pages, wave.sequences) for wave in taken),
    )
    if site.replica.on_gpu:  # where the scratch of the largest step is set aside at the start
        return MemoryEstimate(site.footprint(held, budget.step_tokens, budget.sequences), True)
    footprint = site.footprint(
        held,
        step_tokens=min(budget.step_tokens, max(wave.computed for wave in taken)),
        sequences=max(wave.drawn for wave in taken) or 1,
    )
    return MemoryEstimate(footprint, True)


def _timing(
    sites: Sequence[Site], workload: Workload, tokens: int, hardware: Hardware | None
) -> Timing:
    """Rows are shared in proportion to speed, and no prompt is split between workers."""
    alone: list[tuple[Phases, Rates]] = []
    for site in sites:
        rates = hardware.rates if hardware else measure_rates(site.replica.settings)
        model = CostModel(site.replica, rates, floor=hardware is not None)
        phases = model.of(site.waves(workload, limited=site.fits(tokens)))
        alone += [(phases, rates)] * site.workers
    alone.sort(key=lambda entry: entry[0].whole.seconds)
    phases, rates = alone[0]
    busy = alone[: workload.total(lambda span: 1)]
    share = workload.scale / sum(phases.whole.seconds / other.whole.seconds for other, _ in busy)
    return Timing(Phases(phases.prefill * share, phases.decode * share), rates, hardware is None)
