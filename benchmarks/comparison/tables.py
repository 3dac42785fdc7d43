"""The results as Markdown, and their place in the docs."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from comparison.engines import ENGINES, OURS
from comparison.results import Figure, Results
from comparison.targets import targets
from comparison.workloads import Workload
from rowmill.errors import RefusedError

OPENING, CLOSING = "<!-- comparison -->", "<!-- /comparison -->"
UNITS = {"classify": "rows/s", "concurrent": "tokens/s", "stream": "tokens/s"}  # others: seconds
Workloads = Mapping[str, Workload]


def amount(workload: Workload, figure: Figure) -> str:
    """The median, in the workload's unit, to three digits."""
    value = figure.seconds
    if workload.kind in UNITS:
        value = figure.last.all_prompts * workload.new_tokens / figure.seconds
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def markdown(results: Results, workloads: Workloads) -> str:
    shown = {name: one for name, one in workloads.items() if results.figures(name)}
    sections = [
        f"Hardware: {results.machine}. {_limits(results)}".strip(),
        "### Speed",
        "Medians of interleaved runs, with the model loaded and the cache cold. In brackets is the "
        "spread: the slowest run less the fastest, as a share of the median. The fastest engine is "
        "in bold. The last column is the least time that the limits allow, over rowmill's time.",
        _speed(results, shown),
        "\n".join(_remarks(results, workloads)),
        "### Agreement with fp32",
        "For `classify`, the labels that equal fp32's. Elsewhere, the greedy tokens before an "
        "answer first departs from fp32's, which one near tie can bring about.",
        _by_engine(results, [name for name in shown if shown[name].checked], _agreement),
        "### Peak memory, MB",
        _by_engine(results, shown, _memory),
        f"Versions: {_versions(results)}.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def insert(page: Path, text: str) -> None:
    """Replace what lies between the two marks. A page without them gets them at its end."""
    old = page.read_text("utf-8") if page.exists() else "# Benchmarks\n"
    before, _, rest = old.partition(OPENING)
    if rest and CLOSING not in rest:
        raise RefusedError(f"{page} has {OPENING} but no {CLOSING} after it. Add that line.")
    after = rest.partition(CLOSING)[2] if rest else "\n"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(
        f"{before.rstrip()}\n\n{OPENING}\n\n{text}\n{CLOSING}{after}", "utf-8", newline="\n"
    )


def _speed(results: Results, workloads: Workloads) -> str:
    rows = []
    for name, workload in workloads.items():
        figures = results.figures(name)
        best = min(figure.seconds for figure in figures.values())
        row = [f"`{name}`: {workload.title}", UNITS.get(workload.kind, "s")]
        for engine in ENGINES:
            if (figure := figures.get(engine)) is None:
                row.append("no time" if results.gap(name, engine) else "")
                continue
            bold = "**" if figure.seconds == best and len(figures) > 1 else ""
            spread = f"{figure.spread:.0%}" if len(figure.runs) > 1 else "1 run"
            row.append(f"{bold}{amount(workload, figure)}{bold} ({spread})")
        share = figures[OURS].share_of_limit if OURS in figures else None
        rows.append([*row, f"{share:.0%}" if share else ""])
    return _table(["Workload", "Unit", *_titles(), "Share of the limit"], rows)


def _remarks(results: Results, workloads: Workloads) -> Iterable[str]:
    for name in workloads:
        runs = [figure.last for figure in results.figures(name).values()]
        if parts := [run for run in runs if run.prompts < run.all_prompts]:
            sizes = "; ".join(f"{ENGINES[run.engine].title}: {run.prompts}" for run in parts)
            yield (
                f"- `{name}` is scaled to its {parts[0].all_prompts:,} prompts from a subset of "
                f"whole batches, evenly spaced by length ({sizes})."
            )
        for engine in ENGINES:
            if reason := results.gap(name, engine):
                yield f"- `{name}`, {ENGINES[engine].title}: {reason}."


def against_targets(results: Results) -> str:
    """For whoever runs the comparison. It is no part of the page."""
    rows = []
    for target in targets(results):
        value = "not run" if target.value is None else target.form.format(target.value)
        rows.append(
            [
                f"`{target.workload}`" if target.workload else "",
                target.what,
                value + ("" if target.side_by_side else " (from separate runs)"),
                "" if target.goal is None else f"{target.bound} {target.form.format(target.goal)}",
                {True: "yes", False: "**no**", None: ""}[target.met],
            ]
        )
    return _table(["Workload", "rowmill's figure", "Measured", "Target", "Met"], rows)


def _by_engine(results: Results, names: Iterable[str], cell: Callable[[Figure], str]) -> str:
    rows = []
    for name in names:
        figures = results.figures(name)
        rows.append([f"`{name}`", *(cell(figures[e]) if e in figures else "" for e in ENGINES)])
    return _table(["Workload", *_titles()], rows)


def _agreement(figure: Figure) -> str:
    found = figure.agreement
    return f"{found.same:,} of {found.of:,}" if found else ""


def _memory(figure: Figure) -> str:
    return f"{figure.peak_bytes / 1e6:,.0f}" if figure.peak_bytes else ""


def _limits(results: Results) -> str:
    measured = [run.limits for run in results.runs if run.limits]
    if not measured:
        return ""
    giga = {name: statistics.median(one[name] for one in measured) / 1e9 for name in measured[0]}
    return (
        f"Its limits, measured in each round (medians): "
        f"{giga['bytes_per_second']:.1f} GB/s from memory, and "
        f"{giga['peak_ops_per_second']:.0f} GOP/s "
        f"at the multiply-add instruction's peak. rowmill's matrix kernel ran at "
        f"{giga['matmul_ops_per_second']:.0f} GOP/s, and its attention at "
        f"{giga['attention_ops_per_second']:.0f}."
    )


def _versions(results: Results) -> str:
    latest = {run.engine: run.version for run in results.runs if run.workload != "start"}
    names = {ENGINES[engine].title.partition(",")[0]: latest[engine] for engine in latest}
    return "; ".join(f"{name} {version}" for name, version in names.items())


def _titles() -> list[str]:
    return [engine.title for engine in ENGINES.values()]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
