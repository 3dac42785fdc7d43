"""An evaluation as tables, and as a picture."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rowmill.errors import RowmillError
from rowmill.extras import require
from rowmill.jobs.summary import WIDEST_TABLE
from rowmill.jobs.tally import NO_LABEL
from rowmill.jobs.wording import aligned, count, printable

Results = dict[str, Any]
_SHOWN_MISTAKES = 5


def to_text(results: Results) -> str:
    blocks, names = [], _names(results)
    for question, each in _by_question(results):
        lines = [f"{printable(question)}, on {count(each[0]['rows'])} (with 95% intervals)"]
        rows = [
            ["", *names],
            ["Accuracy", *(_with_interval(q, "accuracy") for q in each)],
            ["Balanced accuracy", *(_with_interval(q, "balanced_accuracy") for q in each)],
            ["Calibration error", *(_shown(q["calibration_error"], ".3f") for q in each)],
            [
                "Examples",
                *(f"{q['examples']:,} ({q['way']})" if q["examples"] else "-" for q in each),
            ],
            ["Rows a second", *(f"{m['rows_per_second']:,.1f}" for m in results["models"])],
        ]
        blocks.append(lines + aligned(rows))
        for name, figures in zip(names, each, strict=True):
            blocks += [[f"{name}:", *_labels(figures)], _calibration(figures), _mistakes(figures)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _names(results: Results) -> list[str]:
    """As short as tells them apart."""
    whole = [model["model"] or "mock" for model in results["models"]]
    short = [Path(name).name or name for name in whole]
    return [printable(name, 60) for name in (short if len(set(short)) == len(short) else whole)]


def _by_question(results: Results) -> Iterator[tuple[str, list[Results]]]:
    for question in results["models"][0]["questions"]:
        yield question, [model["questions"][question] for model in results["models"]]


def _shown(value: float | None, style: str = ".0%") -> str:
    return "-" if value is None else format(value, style)


def _with_interval(figures: Results, name: str) -> str:
    low, high = figures[f"{name}_interval"]
    return f"{figures[name]:.1%} ({low:.0%} to {high:.0%})"


def _labels(figures: Results) -> list[str]:
    """Precision and recall, and beside them the confusion table, whose columns are numbered."""
    labels, confusion = list(figures["labels"]), figures["confusion"]
    columns = labels if len(labels) <= 2 * WIDEST_TABLE else []
    titles = [f"as {number}" for number in range(1, len(columns) + 1)]
    if any(NO_LABEL in row for row in confusion.values()):
        columns, titles = [*columns, NO_LABEL], [*titles, NO_LABEL]
    rows = [["true label", "rows", "precision", "recall", *titles]]
    for number, (label, own) in enumerate(figures["labels"].items(), 1):
        cells = (str(confusion.get(label, {}).get(column, ".")) for column in columns)
        shares = (_shown(own["precision"]), _shown(own["recall"]))
        rows.append([f"{number} {printable(label, 30)}", f"{own['rows']:,}", *shares, *cells])
    return aligned(rows)


def _calibration(figures: Results) -> list[str]:
    rows = [
        [f"{each['from']:.0%} to {each['to']:.0%}", f"{each['rows']:,}", f"{each['accuracy']:.0%}"]
        for each in figures["calibration"]
    ]
    return aligned([["probability", "rows", "right"], *rows]) if rows else []


def _mistakes(figures: Results) -> list[str]:
    lines = [
        f"  {row['place']}: {printable(row['predicted'] or NO_LABEL)} "
        f"({_shown(row['probability'])}), not {printable(row['truth'])}: "
        f"{printable(row['text'], 70)}"
        for row in figures["mistakes"][:_SHOWN_MISTAKES]
    ]
    return ["  The most confident mistakes:", *lines] if lines else []


def draw(results: Results, path: Path) -> None:
    """A row of two panels for each question."""
    questions, names = list(_by_question(results)), _names(results)
    figure = require("matplotlib.figure", extra="plot", purpose="--plot").Figure(
        figsize=(11, 4.2 * len(questions)), layout="constrained"
    )
    panels = figure.subplots(len(questions), 2, squeeze=False)
    for (question, each), (left, right) in zip(questions, panels, strict=True):
        _draw_recall(left, each)
        left.set_title(
            f"{printable(question)}: balanced accuracy, and each label's recall", parse_math=False
        )
        right.plot([0, 1], [0, 1], color="black", linewidth=0.8)
        for index, (name, figures) in enumerate(zip(names, each, strict=True)):
            x, y, rows = (
                [part[key] for part in figures["calibration"]]
                for key in ("probability", "accuracy", "rows")
            )
            sizes = [10 + 400 * size / figures["rows"] for size in rows]
            right.scatter(x, y, sizes, color=f"C{index}", alpha=0.7, label=_plain(name))
        right.set(xlabel="probability of the answer", ylabel="share that is right")
        right.set_title("Calibration (a larger dot is more rows)")
        right.legend(loc="upper left")
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise RowmillError(f"{path} cannot be written: {error.strerror}.") from error


def _draw_recall(axes: Any, each: Sequence[Results]) -> None:
    labels = list(each[0]["labels"])[: 2 * WIDEST_TABLE]
    height = 0.8 / len(each)
    for index, figures in enumerate(each):
        recalls = [figures["labels"][label]["recall"] or 0 for label in labels]
        places = [row + (index + 0.5) * height - 0.4 for row in range(len(labels) + 1)]
        axes.barh(places, [figures["balanced_accuracy"], *recalls], height, color=f"C{index}")
        axes.plot(figures["balanced_accuracy_interval"], [places[0]] * 2, "|-", color="black")
    axes.set_yticks(range(len(labels) + 1), ["(balanced)", *(_plain(name) for name in labels)])
    axes.set_xlim(0, 1)
    axes.invert_yaxis()


def _plain(text: str) -> str:
    """Matplotlib reads what lies between two dollar signs as a formula."""
    return printable(text, 30).replace("$", r"\$")
