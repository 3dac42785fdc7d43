"""A sweep as a picture: time against n, and decoding under the roofline."""

from pathlib import Path
from typing import Any

import numpy as np

from rowmill.errors import RefusedError, RowmillError
from rowmill.extras import require
from rowmill.planning.hardware import at_peak
from rowmill.planning.sweep.outcome import Sweep
from rowmill.planning.sweep.verdict import Roofline

FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Before any timing is done."""
    if path.suffix.lower() not in FORMATS:
        raise RefusedError(f"--plot writes {', '.join(FORMATS)}. Give {path} one of those endings.")
    if not path.parent.is_dir():
        raise RefusedError(f"There is no folder {path.parent} for the plot. Make it first.")
    require("matplotlib.figure", extra="plot", purpose="--plot")


def write_plot(outcome: Sweep, path: Path) -> None:
    roofline = outcome.roofline
    panels = 2 if roofline and outcome.trial.new_tokens > 1 else 1
    figure = require("matplotlib.figure", extra="plot", purpose="--plot").Figure(
        figsize=(5.5 * panels, 4.2), layout="constrained"
    )
    axes = figure.subplots(1, panels, squeeze=False)[0]
    trial = outcome.trial
    title = f"{outcome.target}\n{trial.prompt_tokens:,} prompt tokens, {trial.new_tokens:,} new"
    figure.suptitle(title, fontsize=10, parse_math=False)
    _times(axes[0], outcome)
    if roofline and panels == 2:
        _roofline(axes[1], outcome, roofline)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise RowmillError(f"{path} cannot be written: {error.strerror}.") from error


def _times(axes: Any, outcome: Sweep) -> None:
    counts = [point.n for point in outcome.points]
    axes.plot(counts, [point.seconds for point in outcome.points], "o-", label="measured")
    if roofline := outcome.roofline:
        between = np.unique(np.linspace(1, counts[-1], 32).round().astype(int)).tolist()
        if roofline.measured:
            expected = [roofline.expected(n).whole.seconds for n in between]
            axes.plot(between, expected, "--", label="at the kernels' measured rates")
        least = [roofline.least(n) for n in between]
        axes.plot(between, least, color="black", label=f"the least on {roofline.site.name}")
    things = "different prompts" if outcome.trial.distinct else "samples"
    axes.set(xlabel=things, ylabel="seconds", xticks=counts, title="Time")
    axes.set_ylim(bottom=0)
    axes.legend()


def _roofline(axes: Any, outcome: Sweep, roofline: Roofline) -> None:
    rates = at_peak(roofline.rates)
    ridge = rates.peak_ops_per_second / rates.bytes_per_second
    reach = [ridge]
    for point in outcome.points:
        # Different prompts are read and written in the same steps, so they count as a whole.
        phases, whole = roofline.expected(point.n), outcome.trial.distinct
        cost = phases.whole if whole or not point.decode_seconds else phases.decode
        seconds = point.seconds if whole or not point.decode_seconds else point.decode_seconds
        place = (cost.ops / cost.bytes, cost.ops / seconds / 1e9)
        axes.plot(*place, "o", color="C0")
        axes.annotate(f"n = {point.n}", place, (5, -12), textcoords="offset points", fontsize=8)
        reach.append(place[0])
    x = np.array([min(reach) / 2, ridge, max(reach) * 2])
    axes.plot(x, np.minimum(x, ridge) * rates.bytes_per_second / 1e9, color="black")
    axes.set(xscale="log", yscale="log", xlabel="operations for each byte read", ylabel="GOP/s")
    axes.set_title(f"{'The run' if outcome.trial.distinct else 'Decoding'} under the roofline")
