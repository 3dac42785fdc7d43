"""What a person sees while the questions run: progress, and each answer as it comes."""

import sys
from collections.abc import Sequence
from typing import Any

from rowmill.executors.answering import Outcomes
from rowmill.executors.executor import Executor
from rowmill.formats.notes import spell_places
from rowmill.jobs.progress import ProgressBar


def show_progress(
    executor: Executor, tokens: ProgressBar, answers: ProgressBar, outcomes: Outcomes
) -> None:
    """Counts prompt tokens until they are all computed, and then answers."""
    started = executor.started is not None
    computed = sum(worker.stats.computed_prompt_tokens for worker in executor.workers)
    finished = answers.done + len(outcomes) == answers.total
    tokens.advance(max(0, computed - tokens.done), show=started and not finished)
    answers.advance(len(outcomes), show=started and tokens.done >= tokens.total)


def print_answer(
    number: int, question: str, fields: dict[str, Any], *, name_documents: bool
) -> None:
    lines = []
    if label := fields.get("predicted_label"):
        lines.append(f"{label.capitalize()} ({fields['label_probs'][label]:.0%})")
    if fields["error"]:
        lines.append(f"Error: {fields['error']}")
    elif label != "yes":
        lines.append(fields["llm_output"].strip() or "(The model wrote nothing.)")
    if fields["finish_reason"] == "length":
        lines.append("(Cut off at the token limit.)")
    if fields["passages"]:
        lines.append(f"From {_places(fields['passages'], name_documents)}.")
    body = "\n".join(lines).replace("\n", "\n   ")
    _write(f"{number}. {question}\n   {body}\n\n")


def _places(passages: Sequence[dict[str, Any]], name_documents: bool) -> str:
    places: dict[tuple[str, str], dict[int, None]] = {}
    for passage in passages:
        unit = "line" if passage["page"] is None else "page"
        places.setdefault((passage["document"], unit), {})[passage[unit]] = None
    return "; ".join(
        spell_places(unit, list(numbers)) + f" of {document}" * name_documents
        for (document, unit), numbers in places.items()
    )


def _write(text: str) -> None:
    """Without what a terminal would obey, and without failing on what its encoding lacks."""
    text = text.replace("\r\n", "\n")
    shown = "".join(
        ascii(c)[1:-1] if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c
        for c in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(shown.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
