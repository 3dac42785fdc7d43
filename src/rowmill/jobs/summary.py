"""The closing summary, as plain text."""

import math

from rowmill.jobs.report import Report
from rowmill.jobs.tally import NO_LABEL, LabelCounts, Tally
from rowmill.jobs.wording import aligned, count, printable
from rowmill.tasks.verdicts import DOUBTFUL_BELOW

WIDEST_TABLE = 12  # labels; past it, a confusion table no longer fits a terminal


def summary(report: Report, tally: Tally, destination: str) -> str:
    lines = [f"Wrote {count(tally.rows)} to {destination}."]
    if report.resumed_rows:
        lines.append(f"{report.resumed_rows:,} of them came from the earlier run.")
    lines += savings(report)
    if report.inference_seconds:
        speed = f"{report.rows_per_second:,.1f} rows/s"
        if report.output_tokens:
            speed += f" and {report.output_tokens_per_second:,.0f} output tokens/s"
        lines.append(
            f"{speed} for {report.inference_seconds:,.1f} s, after {report.load_seconds:,.1f} s of "
            f"loading. Computed {report.computed_prompt_tokens:,} of {report.prompt_tokens:,} "
            "prompt tokens."
        )
    if len(report.workers) > 1 or any(worker["lost"] for worker in report.workers):
        for slot, worker in enumerate(report.workers):
            lost = f", lost {count(worker['lost'], 'time')}" if worker["lost"] else ""
            lines.append(f"  Worker {slot} ({worker['device']}): {count(worker['rows'])}{lost}")
    for counts in tally.counts:
        lines += _labels(counts)
    if tally.doubtful:
        lines.append(
            f"{count(tally.doubtful)} {'is' if tally.doubtful == 1 else 'are'} doubtful: an answer "
            f"has a probability under {DOUBTFUL_BELOW:.0%}. Correct those, and give them back as "
            "--examples."
        )
    if tally.truncated and tally.embeds:
        lines.append(
            f"Only the start of {count(tally.truncated, 'long text')} was embedded: see the "
            "truncated field, and --max-input-tokens."
        )
    elif tally.truncated and tally.documents:
        long = count(tally.truncated, "long document")
        lines.append(f"Questions saw only passages or notes of {long}: see the truncated field.")
    elif tally.truncated:
        lines.append(f"--max-input-tokens shortened {count(tally.truncated)}.")
    if tally.cut:
        lines.append(
            f"A limit cut off {count(tally.cut, 'output')}: see --max-new-tokens and maxLength."
        )
    if tally.failed:
        lines.append(f"{count(tally.failed)} failed, and the output says why.")
        lines += [f"  {at}: {printable(error, 300)}" for at, error in tally.errors.items()]
    return "\n".join(lines)


def savings(report: Report) -> list[str]:
    lines = []
    if report.reused_rows:
        lines.append(f"{count(report.reused_rows)} reused an answer, and cost nothing.")
    if report.partly_reused_rows:
        lines.append(f"{count(report.partly_reused_rows)} reused the answers to some questions.")
    if (proxy := report.proxy) and proxy["unused"]:
        lines.append(f"The proxy was not used. {proxy['unused']}")
    elif proxy:
        least = math.floor(1000 * proxy["agreement_bound"] + 1e-6) / 1000
        likely = proxy["expected_agreement"]
        lines.append(
            f"The proxy answered {proxy['share']:.1%} of the rows, and --model the other "
            f"{proxy['model_share']:.1%}. With {proxy['confidence']:.0%} confidence, at least "
            f"{least:.1%} of all answers are --model's (probably {likely:.1%})."
        )
    return lines


def _labels(counts: LabelCounts) -> list[str]:
    common, labels = counts.predicted.most_common(WIDEST_TABLE), counts.verdict.labels
    listed = ", ".join(f"{printable(label or NO_LABEL)} {rows:,}" for label, rows in common)
    title = (
        "Labels" if counts.verdict.field == "predicted_label" else printable(counts.verdict.field)
    )
    lines = [f"{title}: {listed}{', ...' * (len(counts.predicted) > len(common))}"]
    strangers = ", ".join(map(printable, list(counts.confusion)[len(labels) :][:5]))
    if counts.accuracy is None:
        note = f"There is no accuracy: the label field holds none of the labels, but {strangers}."
        return lines + [note] * bool(strangers)
    lines.append(f"Accuracy: {counts.accuracy:.1%} ({counts.right:,} of {counts.judged:,})")
    if strangers:
        lines.append(f"The label field has values that no label matches, such as {strangers}.")
    return lines + (_confusion(counts) if len(labels) <= WIDEST_TABLE else [])


def _confusion(counts: LabelCounts) -> list[str]:
    columns = [*counts.verdict.labels, *([None] if counts.predicted[None] else [])]
    cells = [["true \\ predicted", *(printable(label or NO_LABEL, 20) for label in columns)]]
    for truth, row in counts.confusion.items():
        cells.append([printable(truth, 20), *(f"{row[label]:,}" for label in columns)])
    return aligned(cells[: 2 * WIDEST_TABLE])
