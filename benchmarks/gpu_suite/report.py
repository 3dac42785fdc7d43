"""The measurements as a table, and the targets beside them."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpu_suite.workloads import LARGE, TINY, Case, samples_name

ENGINES = ("rowmill", "generate_batch", "generate", "vllm")
LEAST_CLASSIFY_SPEEDUP = 3.0
MOST_SAMPLES_RATIO = 1.34
LEAST_BANDWIDTH_SHARE = 0.7
_MISSING = "not measured"


@dataclass(frozen=True)
class Measurement:
    model: str
    case: str
    engine: str
    setup: str
    seconds: list[float]  # of each round
    first_tokens: list[int]  # of greedy answers
    decode_bytes_per_second: float | None
    rated_bytes_per_second: float | None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


Found = Mapping[tuple[str, str], Measurement]  # by case and engine


def render(cases: Mapping[str, Sequence[Case]], measurements: Sequence[Measurement]) -> str:
    lines = ["", *sorted({f"{m.engine}: {m.setup}" for m in measurements})]
    for model, own in cases.items():
        found = {(m.case, m.engine): m for m in measurements if m.model == model}
        lines += ["", _row(f"{model}, seconds", *ENGINES, "same 1st token")]
        for case in own:
            cells = (found.get((case.name, engine)) for engine in ENGINES)
            seconds = [f"{cell.median:.3f}" if cell else _MISSING for cell in cells]
            lines.append(_row(case.name, *seconds, _agreement(found, case.name)))
        lines += _targets(model, found)
    return "\n".join(lines)


def _row(title: str, *cells: str) -> str:
    return (f"{title:<24}" + "".join(f"{cell:>16}" for cell in cells)).rstrip()


def _agreement(found: Found, case: str) -> str:
    ours, theirs = found.get((case, "rowmill")), found.get((case, "generate"))
    if not ours or not theirs or not ours.first_tokens:
        return ""
    same = sum(a == b for a, b in zip(ours.first_tokens, theirs.first_tokens, strict=True))
    return f"{same} of {len(ours.first_tokens)}"


def _targets(model: str, found: Found) -> list[str]:
    def ratio(above: tuple[str, str], below: tuple[str, str]) -> float | None:
        return found[above].median / found[below].median if {above, below} <= set(found) else None

    speedup = ratio(("classify", "generate_batch"), ("classify", "rowmill"))
    what = "classify, speed over generate_batch's"
    lines = [_target(what, speedup, "at least", LEAST_CLASSIFY_SPEEDUP)]
    if model in (LARGE, TINY):
        one, many = ((samples_name(n, 256), "rowmill") for n in (1, 64))
        what = "time of 64 samples over one's"
        lines.append(_target(what, ratio(many, one), "at most", MOST_SAMPLES_RATIO))
        share = None
        if (m := found.get(one)) and m.decode_bytes_per_second and m.rated_bytes_per_second:
            share = m.decode_bytes_per_second / m.rated_bytes_per_second
        what = "one sample's share of rated bandwidth"
        lines.append(_target(what, share, "at least", LEAST_BANDWIDTH_SHARE))
    return lines


def _target(what: str, value: float | None, bound: str, goal: float) -> str:
    figure = _MISSING if value is None else f"{value:.2f}"
    return f"{what}: {figure} (target on an H100: {bound} {goal:.2f})"
