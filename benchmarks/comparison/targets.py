"""rowmill's targets, each beside what was measured."""

import statistics
from dataclasses import dataclass
from typing import Literal

from comparison.engines import ENGINES, OURS, PLAIN, REFERENCE
from comparison.results import Figure, Results

Bound = Literal["at least", "at most", "under"]


@dataclass(frozen=True)
class Target:
    workload: str
    what: str
    value: float | None  # None if a run that it needs is missing
    form: str  # formats the value and the goal
    bound: Bound
    goal: float | None  # None if the figure is only reported
    side_by_side: bool = True

    @property
    def met(self) -> bool | None:
        if self.value is None or self.goal is None:
            return None
        if self.bound == "at least":
            return self.value >= self.goal
        return self.value <= self.goal if self.bound == "at most" else self.value < self.goal


def targets(results: Results) -> list[Target]:
    def figure(workload: str, engine: str = OURS) -> Figure | None:
        return results.figures(workload).get(engine)

    def speed(workload: str, whose: str, peer: Figure | None, goal: float | None) -> Target:
        return _ratio(workload, f"Speed over {whose}", peer, figure(workload), "at least", goal)

    def lead(workload: str, goal: float | None = None, agreeing: float = 0.0) -> Target:
        peer, whose = results.fastest_peer(workload, agreeing), "the fastest peer"
        if agreeing:
            whose += f" that keeps {agreeing:.0%} of fp32's labels"
        if peer:
            whose += f" ({ENGINES[peer.last.engine].title})"
        return speed(workload, whose, peer, goal)

    def cost(workload: str, whose: str, other: Figure | None, goal: float) -> Target:
        return _ratio(workload, f"Time over {whose}", figure(workload), other, "at most", goal)

    def memory(workload: str, peer: str, goal: float) -> Target:
        ours, theirs = (
            own and own.peak_bytes for own in (figure(workload), figure(workload, peer))
        )
        ratio = ours / theirs if ours and theirs else None
        return Target(workload, f"Peak memory over {peer}'s", ratio, "{:.2f}×", "at most", goal)

    labels, start = figure("classify"), figure("start")
    agreement = labels.agreement.share if labels and labels.agreement else None
    megabytes = labels.peak_bytes / 1e6 if labels and labels.peak_bytes else None
    computed = labels.last.computed_prompt_tokens if labels else None
    seconds = start.seconds if start else None
    kernel = _kernel(results)
    return [
        lead("classify", 1.8),
        lead("classify", 2, agreeing=0.97),
        speed("classify", "plain Transformers", figure("classify", PLAIN), 12),
        speed("classify", "tuned Transformers", figure("classify", REFERENCE), 1.6),
        Target("classify", "Labels equal to fp32's", agreement, "{:.1%}", "at least", 0.98),
        Target("classify", "Prompt tokens computed", computed, "{:,.0f}", "at most", 23_000),
        Target("classify", "Peak memory", megabytes, "{:,.0f} MB", "under", 600),
        Target("start", "Time from command to exit", seconds, "{:.2f} s", "under", 1.5),
        lead("concurrent", 2.2),
        lead("samples", 3.5),
        cost("samples", "rowmill's for one sample", figure("samples-1"), 3.5),
        cost("samples", "plain Transformers' for one sample", figure("samples-1", PLAIN), 1.3),
        cost("samples-adapter", "rowmill's with no adapter", figure("samples"), 1.35),
        lead("document", 2.2),
        speed("document", "plain Transformers", figure("document", PLAIN), 8),
        cost("document", "rowmill's for one question", figure("document-1"), 1.25),
        lead("stream", 1.25),
        lead("classify-0.5b", 1.8),
        lead("stream-0.5b"),
        lead("classify-q4", 4),
        lead("stream-q4", 1),
        memory("classify-q4", "llama.cpp", 1.2),
        memory("stream-q4", "llama.cpp", 1.2),
        Target("", "Matrix kernel over its instruction's peak", kernel, "{:.0%}", "at least", 0.8),
    ]


def _ratio(
    workload: str,
    what: str,
    top: Figure | None,
    bottom: Figure | None,
    bound: Bound,
    goal: float | None,
) -> Target:
    if top is None or bottom is None:
        return Target(workload, what, None, "{:.2f}×", bound, goal)
    value = top.seconds / bottom.seconds
    return Target(workload, what, value, "{:.2f}×", bound, goal, top.beside(bottom))


def _kernel(results: Results) -> float | None:
    measured = [run.limits for run in results.runs if run.limits]
    shares = [one["matmul_ops_per_second"] / one["peak_ops_per_second"] for one in measured]
    return statistics.median(shares) if shares else None
