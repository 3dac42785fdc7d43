"""Which replicas to run, and where."""

from collections.abc import Sequence
from dataclasses import replace

from rowmill.engine.settings import EngineSettings
from rowmill.executors.cores import usable_cores
from rowmill.executors.devices import choose_devices


def replicas(settings: EngineSettings, devices: Sequence[str] | None) -> tuple[EngineSettings, ...]:
    """One for each device. Unless `settings` gives the threads, CPU workers divide the cores."""
    chosen = choose_devices(devices)
    share, spare = divmod(usable_cores(), max(1, chosen.count("cpu")))
    placed = []
    for position, device in enumerate(chosen):
        threads = settings.threads
        if threads is None and device == "cpu":
            threads = max(1, share + (chosen[:position].count("cpu") < spare))
        placed.append(replace(settings, device=device, threads=threads))
    return tuple(placed)
