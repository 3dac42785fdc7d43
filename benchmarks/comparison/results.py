"""The raw results, as one JSON file, and the figures that follow from them."""

import json
import statistics
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

from comparison.engines import ENGINES, OURS
from rowmill.errors import RefusedError


@dataclass(frozen=True)
class Agreement:
    """With fp32, in labels or tokens."""

    same: int
    of: int

    @property
    def share(self) -> float:
        return self.same / self.of


@dataclass(frozen=True)
class Run:
    workload: str
    engine: str
    round: int
    started: str  # when the command started: runs with the same value were side by side
    seconds: float
    prompts: int  # that were timed
    all_prompts: int
    version: str = ""
    peak_bytes: int | None = None
    agreement: Agreement | None = None
    computed_prompt_tokens: int | None = None
    limits: dict[str, float] | None = None  # the machine's, measured in the same round
    least_seconds: float | None = None  # that those limits allow

    @property
    def whole_seconds(self) -> float:
        return self.seconds * self.all_prompts / self.prompts


@dataclass(frozen=True)
class Gap:
    """Why an engine has no time."""

    workload: str
    engine: str
    reason: str


@dataclass(frozen=True)
class Figure:
    """One engine on one workload, over all rounds. Times are for the whole workload."""

    runs: tuple[Run, ...]

    @property
    def last(self) -> Run:
        return self.runs[-1]

    @property
    def seconds(self) -> float:
        return statistics.median(run.whole_seconds for run in self.runs)

    @property
    def spread(self) -> float:
        """The slowest run less the fastest, as a share of the median."""
        times = [run.whole_seconds for run in self.runs]
        return (max(times) - min(times)) / self.seconds

    @property
    def peak_bytes(self) -> int | None:
        return max((run.peak_bytes for run in self.runs if run.peak_bytes), default=None)

    @property
    def agreement(self) -> Agreement | None:
        """The worst of the rounds."""
        known = [run.agreement for run in self.runs if run.agreement]
        return min(known, key=lambda agreement: agreement.share, default=None)

    @property
    def share_of_limit(self) -> float | None:
        shares = [run.least_seconds / run.whole_seconds for run in self.runs if run.least_seconds]
        return statistics.median(shares) if shares else None

    def beside(self, other: "Figure") -> bool:
        return bool({run.started for run in self.runs} & {run.started for run in other.runs})


@dataclass
class Results:
    machine: str
    runs: list[Run] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text("utf-8"))
            runs = [
                Run(**run | {"agreement": run["agreement"] and Agreement(**run["agreement"])})
                for run in saved["runs"]
            ]
            return cls(saved["machine"], runs, [Gap(**gap) for gap in saved["gaps"]])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RefusedError(
                f"{path} holds no results of a comparison ({error}). Name another with --results."
            ) from error

    def save(self, path: Path) -> None:
        """One run a line."""
        lists = {"runs": map(asdict, self.runs), "gaps": map(asdict, self.gaps)}
        parts = [f'"machine": {json.dumps(self.machine)}']
        for name, items in lists.items():
            lines = ",".join(f"\n  {json.dumps(item)}" for item in items)
            parts.append(f'"{name}": [{lines}\n]')
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + ".partial")
        partial.write_text("{\n" + ",\n".join(parts) + "\n}\n", "utf-8")
        partial.replace(path)

    def forget(self, workload: str, engines: Collection[str]) -> None:
        self.runs = [r for r in self.runs if r.workload != workload or r.engine not in engines]
        self.gaps = [g for g in self.gaps if g.workload != workload or g.engine not in engines]

    def figures(self, workload: str) -> dict[str, Figure]:
        runs = [run for run in self.runs if run.workload == workload]
        found = {name: tuple(run for run in runs if run.engine == name) for name in ENGINES}
        return {name: Figure(own) for name, own in found.items() if own}

    def gap(self, workload: str, engine: str) -> str | None:
        return next(
            (g.reason for g in self.gaps if (g.workload, g.engine) == (workload, engine)), None
        )

    def fastest_peer(self, workload: str, agreeing: float = 0.0) -> Figure | None:
        """Among those that keep at least the share `agreeing` of fp32's answers."""
        peers = [figure for name, figure in self.figures(workload).items() if name != OURS]
        if agreeing:
            peers = [peer for peer in peers if peer.agreement and peer.agreement.share >= agreeing]
        return min(peers, key=lambda peer: peer.seconds, default=None)
