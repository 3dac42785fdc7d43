"""The timed rounds. Within a round, a workload's engines run back to back."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from comparison.bench import Bench
from comparison.engines import OURS, PLAIN
from comparison.floor import least_seconds
from comparison.results import Gap, Results, Run
from rowmill.backends.cpu.limits import measure
from rowmill.errors import RowmillError
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config
from rowmill.models.hub import locate

FAR_BEHIND = 1.3  # times the fastest peer's time
LONG_RUN = 15.0  # seconds
FAILED = "the run failed"


@dataclass
class Rounds:
    results: Results
    path: Path  # where they are saved after every run
    time_limit: float
    slow_once: bool = False
    failures: int = 0
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def play(self, bench: Bench, engines: Sequence[str], number: int) -> None:
        """Each round starts with another engine, so that none always follows the same one."""
        shift = (number - 1) % len(engines)
        for engine in [*engines[shift:], *engines[:shift]]:
            if not self.is_due(bench.name, engine, number):
                continue
            found = self._run(bench, engine, number)
            if isinstance(found, Run):
                self.results.runs.append(found)
                news = f"{found.seconds:.2f} s for {found.prompts} of {found.all_prompts} prompts"
            else:
                self.results.gaps.append(found)
                news = found.reason
            self.results.save(self.path)
            print(f"round {number}, {bench.name}, {engine}: {news}", file=sys.stderr, flush=True)

    def is_due(self, workload: str, engine: str, number: int) -> bool:
        if self.results.gap(workload, engine):
            return False
        figure = self.results.figures(workload).get(engine)
        if figure is None:
            return True
        if any(run.round == number for run in figure.runs):
            return False
        fastest = self.results.fastest_peer(workload)
        if not self.slow_once or fastest is None or engine in (OURS, PLAIN):
            return True
        return figure.last.seconds < LONG_RUN or figure.seconds < FAR_BEHIND * fastest.seconds

    def _run(self, bench: Bench, engine: str, number: int) -> Run | Gap:
        if reason := bench.workload.skipped.get(engine):
            return Gap(bench.name, engine, reason)
        job = bench.job(engine)
        limits = _limits("int8", job.threads, number) if engine == OURS else None
        try:
            outcome = bench.run(engine, job, self.time_limit)
        except subprocess.TimeoutExpired:
            return Gap(bench.name, engine, f"stopped after {self.time_limit:g} s")
        except RowmillError as error:
            print(error, file=sys.stderr)
            self.failures += 1
            return Gap(bench.name, engine, FAILED)
        run = Run(
            bench.name,
            engine,
            number,
            self.started,
            outcome.seconds,
            len(outcome.rows),
            len(job.prompts),
            outcome.version,
            outcome.peak_bytes,
            bench.agreement(engine, outcome),
            outcome.computed_prompt_tokens,
            limits,
        )
        if limits is None or job.kind == "start" or job.adapter:
            return run
        network = build_network(read_config(locate(job.model)))
        precision = "int4" if bench.workload.quantisation else "int8"
        own = _limits(precision, job.threads, number)  # four bits may use a faster instruction
        return replace(run, least_seconds=least_seconds(network, job, own, precision))


@cache
def _limits(precision: str, threads: int, round_number: int) -> dict[str, float]:
    measure.cache_clear()  # each round measures afresh
    return asdict(measure(precision, threads))
