"""A sweep from end to end, on this machine or on a server."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.loader import load_engine
from rowmill.executors.local import LocalExecutor
from rowmill.executors.placement import replicas
from rowmill.planning.capacity import local_sites, named_site
from rowmill.planning.fit import check_fits
from rowmill.planning.hardware import GPUS, Hardware
from rowmill.planning.measuring import measure_rates
from rowmill.planning.remedies import shortfall
from rowmill.planning.subject import find_network
from rowmill.planning.sweep.local import time_here
from rowmill.planning.sweep.outcome import Sweep
from rowmill.planning.sweep.trial import Point, Trial
from rowmill.planning.sweep.verdict import Roofline
from rowmill.planning.wording import spell_seconds

if TYPE_CHECKING:
    from rowmill.planning.sweep.remote import RemoteTarget

log = logging.getLogger(__name__)

_WARM_UP_PROMPT = 64
_WARM_UP_TOKENS = 3


def sweep_here(
    settings: EngineSettings,
    devices: Sequence[str] | None,
    trial: Trial,
    counts: Sequence[int],
    other: Hardware | None = None,
) -> Sweep:
    if devices and len(devices) > 1:
        raise RefusedError("A sweep times one replica. Give --devices one device.")
    settings = replicas(settings, devices)[0]
    network = find_network(settings.model)
    tokens = trial.prompt_tokens + trial.new_tokens
    if tokens > network.shape.context:
        raise RefusedError(
            f"A prompt and its new tokens come to {tokens:,}, and the context of {settings.model} "
            f"is {network.shape.context:,}. Lower --prompt-tokens or --new-tokens."
        )
    check_fits(settings, [settings.device], context=tokens)
    (site,) = local_sites(network, settings, [settings.device])
    notes: list[str] = []
    elsewhere = None
    if other is not None:
        plain = replace(settings, backend=None, cache_memory=None)
        elsewhere = _datasheet(plain, trial, other, notes)
    # Before the engine is loaded, since on a GPU it takes all the memory that is free.
    roofline = Roofline(site, measure_rates(site.replica.settings), trial, measured=True)
    with closing(LocalExecutor(load_engine(settings), settings.device)) as executor:
        points = _measure(partial(time_here, executor, network.shape.vocabulary), trial, counts)
    target = f"{settings.model} on {executor.engine.description}"
    return Sweep(target, trial, points, roofline, elsewhere, notes)


def sweep_server(
    target: "RemoteTarget",
    settings: EngineSettings,
    trial: Trial,
    counts: Sequence[int],
    hardware: Hardware | None,
) -> Sweep:
    """`settings` describe what the server runs: the shape of its model, and its precision."""
    notes = list(target.notes)
    roofline = None
    if hardware is None:
        notes.append(f"For a verdict, name the server's GPU with --hardware: {', '.join(GPUS)}.")
    else:
        roofline = _datasheet(settings, trial, hardware, notes)
    points = _measure(target.time, trial, counts)
    if roofline and points[0].prompt_tokens:  # the server's own count is the true one
        roofline = replace(roofline, trial=replace(trial, prompt_tokens=points[0].prompt_tokens))
    if short := [
        p.n for p in points if p.output_tokens and p.output_tokens < p.n * trial.new_tokens
    ]:
        listed = ", ".join(map(str, short))
        notes.append(f"Samples ended early at n = {listed}, so those times are too short.")
    return Sweep(target.description, trial, points, roofline, notes=notes)


def _datasheet(
    settings: EngineSettings, trial: Trial, hardware: Hardware, notes: list[str]
) -> Roofline | None:
    """None if the trial cannot run on that hardware. It then adds the reason to `notes`."""
    try:
        network = find_network(settings.model)
    except RefusedError as error:
        raise RefusedError(
            f"A verdict needs the model's shape. {error} Or give --model the Hub id or folder of "
            "what the server runs, and --served-model its name there."
        ) from error
    site = named_site(network, settings, hardware)
    tokens = trial.prompt_tokens + trial.new_tokens
    if tokens > network.shape.context:
        notes.append(f"There is no verdict for {site.name}: the model's context is too short.")
    elif not site.fits(tokens):
        notes.append(f"There is no verdict for {site.name}: {shortfall(site, tokens)}")
    else:
        return Roofline(site, hardware.rates, trial, measured=False)
    return None


def _measure(
    time: Callable[[Trial, int], Point], trial: Trial, counts: Sequence[int]
) -> list[Point]:
    """A short run at each n comes first, so that no point pays for pages, graphs or compiling."""
    short = replace(
        trial,
        prompt_tokens=min(trial.prompt_tokens, _WARM_UP_PROMPT),
        new_tokens=min(trial.new_tokens, _WARM_UP_TOKENS),
        distinct=False,
    )
    points = []
    for n in counts:
        time(short, n)
        points.append(time(trial, n))
        log.info("n = %d took %s.", n, spell_seconds(points[-1].seconds))
    return points
