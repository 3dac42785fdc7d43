"""What the hardware allows for a trial, and what that says about the measured points."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from rowmill.backends.cpu.limits import Rates
from rowmill.engine.request import MAX_SAMPLES
from rowmill.planning.capacity import Site
from rowmill.planning.cost import CostModel, Phases
from rowmill.planning.hardware import at_peak
from rowmill.planning.sweep.trial import Point, Trial
from rowmill.planning.wording import spell_rates, spell_seconds

NEARLY_FREE = 1.25  # times the time of one sample


@dataclass(frozen=True)
class Roofline:
    site: Site
    rates: Rates
    trial: Trial
    measured: bool  # otherwise the rates are a datasheet's

    def expected(self, n: int) -> Phases:
        """At the rates that the kernels reach."""
        return self._cost(n, self.rates, floor=not self.measured)

    def least(self, n: int) -> float:
        """Seconds, at the rate of the multiply-add instruction itself."""
        return self._cost(n, at_peak(self.rates), floor=True).whole.seconds

    def nearly_free(self) -> int:
        most = NEARLY_FREE * self.expected(1).whole.seconds
        counts = range(1, MAX_SAMPLES + 1)
        return bisect_right(counts, most, key=lambda n: self.expected(n).whole.seconds)

    def _cost(self, n: int, rates: Rates, *, floor: bool) -> Phases:
        taken = self.site.waves(self.trial.workload(n))
        return CostModel(self.site.replica, rates, floor=floor).of(taken)


def limits_of(roofline: Roofline, counts: Sequence[int]) -> list[str]:
    """What holds for this hardware, whatever was measured."""
    site, trial, top = roofline.site, roofline.trial, counts[-1]
    things = "prompts" if trial.distinct else "samples"
    source = "as measured" if roofline.measured else "by its datasheet"
    lines = [
        f"On {site.name}, {spell_rates(roofline.rates)} {source}, with "
        f"{site.replica.settings.model} in {site.replica.precision}:",
        f"Reading the prompt is bound by {roofline.expected(1).prefill.bound}, and is done "
        + ("for each prompt." if trial.distinct else "once for all the samples."),
    ]
    if trial.new_tokens > 1:
        for bound, group in groupby(counts, key=lambda n: roofline.expected(n).decode.bound):
            reason = {
                "bandwidth": "a step waits for memory, and more rows add little to what it reads",
                "compute": "a step waits for arithmetic, and each row adds its own",
            }[bound]
            lines.append(
                f"Writing is bound by {bound} at n = {', '.join(map(str, group))}: {reason}."
            )
    free, margin = roofline.nearly_free(), f"within {NEARLY_FREE:g} times the time of one"
    if free > 1:
        lines.append(f"Up to {free:,} {things} can be nearly free ({margin}).")
    else:
        lines.append(f"No further {things} can be nearly free ({margin}).")
    if top > 1:
        least = roofline.least(top)
        lines.append(
            f"The least that {top} could cost is {spell_seconds(least)}, "
            f"{least / roofline.least(1):.2f} times the least for one."
        )
    return lines


def judge(roofline: Roofline, points: Sequence[Point]) -> list[str]:
    """Sets the last point against its floor."""
    first, last = points[0], points[-1]
    least = roofline.least(last.n)
    text = f"Measured: n = {last.n} took {spell_seconds(last.seconds)}, "
    if last is not first:
        text += f"{last.seconds / first.seconds:.2f} times the time of one and "
    text += f"{last.seconds / least:.1f} times the least."
    if last.seconds < least:
        reason = (
            "the limits were measured while the machine was busy"
            if roofline.measured
            else "the server has other hardware or narrower weights, or wrote fewer tokens"
        )
        return [text, f"That is below the floor, so {reason}."]
    expected = roofline.expected(last.n).whole.seconds / roofline.expected(1).whole.seconds
    if last.preemptions:
        return [text, "Sequences were preempted and computed again. Raise --cache-memory."]
    if last.seconds / first.seconds > NEARLY_FREE * expected:
        causes = (
            "sampling, scheduling or another program on this machine"
            if roofline.measured
            else "other load, or software that computes or reads a prompt again for each sample"
        )
        return [text, f"The hardware accounts for a ratio of {expected:.2f}. The rest is {causes}."]
    return [text, f"The ratio is what the hardware allows: real kernels would give {expected:.2f}."]
