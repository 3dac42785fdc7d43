"""A finished sweep, as JSON and as text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rowmill.planning.sweep.trial import Point, Trial
from rowmill.planning.sweep.verdict import Roofline, judge, limits_of
from rowmill.planning.wording import table

_COLUMNS = (  # title, key, format
    ("n", "n", "d"),
    ("seconds", "seconds", ".2f"),
    ("ratio", "ratio", ".2f"),
    ("tokens/s", "tokens_per_second", ",.0f"),
    ("prefill s", "prefill_seconds", ".2f"),
    ("decode s", "decode_seconds", ".2f"),
    ("preemptions", "preemptions", "d"),
    ("least s", "least_seconds", ".2f"),
    ("bound by", "bound", "s"),
    ("decode bound by", "decode_bound", "s"),
)


@dataclass(frozen=True)
class Sweep:
    target: str
    trial: Trial
    points: Sequence[Point]  # by rising n, from 1
    roofline: Roofline | None  # of the hardware that ran them, if it is known
    elsewhere: Roofline | None = None  # of other hardware, for comparison
    notes: Sequence[str] = ()

    def verdict(self) -> list[str] | None:
        if self.roofline is None:
            return None
        counts = [point.n for point in self.points]
        lines = limits_of(self.roofline, counts) + judge(self.roofline, self.points)
        return lines + (["", *limits_of(self.elsewhere, counts)] if self.elsewhere else [])

    def to_json(self) -> dict[str, Any]:
        roofline, verdict = self.roofline, self.verdict()
        return {
            "target": self.target,
            **asdict(self.trial),
            "points": [self._figures(point) for point in self.points],
            "hardware": roofline and roofline.site.name,
            "limits": roofline and {**asdict(roofline.rates), "measured": roofline.measured},
            "nearly_free_up_to": roofline and roofline.nearly_free(),
            "verdict": verdict and "\n".join(verdict),
            "notes": list(self.notes),
        }

    def to_text(self) -> str:
        trial = self.trial
        heading = (
            f"{self.target}\n{'n different prompts' if trial.distinct else 'n samples of a prompt'}"
            f" of {trial.prompt_tokens:,} tokens, {trial.new_tokens:,} new tokens each, cold"
        )
        rows = [[title for title, _, _ in _COLUMNS]]
        for figures in map(self._figures, self.points):
            cells = ((figures[key], style) for _, key, style in _COLUMNS)
            rows.append(["-" if value is None else format(value, style) for value, style in cells])
        blocks = [heading, table(rows), "\n".join(self.notes), "\n".join(self.verdict() or ())]
        return "\n\n".join(filter(None, blocks))

    def _figures(self, point: Point) -> dict[str, Any]:
        roofline = self.roofline
        phases = roofline.expected(point.n) if roofline else None
        return {
            **asdict(point),
            "ratio": point.seconds / self.points[0].seconds,
            "tokens_per_second": point.output_tokens and point.output_tokens / point.seconds,
            "expected_seconds": phases and phases.whole.seconds,
            "least_seconds": roofline and roofline.least(point.n),
            "bound": phases and phases.whole.bound,
            "decode_bound": phases.decode.bound if phases and phases.decode.seconds else None,
        }
