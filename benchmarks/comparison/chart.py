"""The README's chart: a panel for each main workload, in which a longer bar is faster."""

from collections.abc import Mapping
from pathlib import Path

from comparison.engines import ENGINES, OURS
from comparison.results import Results
from comparison.tables import UNITS, amount
from comparison.workloads import Workload
from rowmill.extras import require

PANELS = ("classify", "concurrent", "samples", "document", "stream", "classify-0.5b")
OUR_COLOUR, PEER_COLOUR = "#1f6feb", "#a8b1bb"


def draw(results: Results, workloads: Mapping[str, Workload], path: Path) -> None:
    require("matplotlib", extra="plot", purpose="The chart")
    from matplotlib.figure import Figure

    names = [name for name in PANELS if results.figures(name)]
    if not names:
        return
    height = (len(names) + 1) // 2
    canvas = Figure(figsize=(11, 0.6 + 2.1 * height), layout="constrained")
    for place, name in enumerate(names, 1):
        workload = workloads[name]
        figures = sorted(results.figures(name).values(), key=lambda figure: -figure.seconds)
        engines = [figure.last.engine for figure in figures]
        speeds = [figures[-1].seconds / figure.seconds for figure in figures]
        captions = []
        for figure in figures:
            caption = f"{amount(workload, figure)} {UNITS.get(workload.kind, 's')}"
            if workload.labels and figure.agreement:
                caption += f", {figure.agreement.share:.1%} as fp32"
            captions.append(caption)
        axes = canvas.add_subplot(height, 2, place)
        colours = [OUR_COLOUR if engine == OURS else PEER_COLOUR for engine in engines]
        bars = axes.barh([ENGINES[engine].title for engine in engines], speeds, color=colours)
        axes.bar_label(bars, captions, padding=4, fontsize=9)
        axes.set_title(workload.title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xlim=(0, 1.8), xticks=[])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.supxlabel(f"Longer is faster. Medians on {results.machine}.", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=110, facecolor="white")
