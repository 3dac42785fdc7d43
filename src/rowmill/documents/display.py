"""What a person sees while the questions run: progress, and each answer as it comes."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any, Self

from rowmill.console import show
from rowmill.executors.answering import Outcomes
from rowmill.executors.executor import Executor
from rowmill.jobs.progress import ProgressBar

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # but for tabs and line breaks


class Display:
    """Counts the documents' `tokens` until they are read, and then answers."""

    def __init__(
        self,
        executor: Executor,
        tokens: int,
        questions: Sequence[str],
        resumed: int,
        prints: bool,
        names_documents: bool,
    ) -> None:
        self._executor = executor
        self._tokens = ProgressBar(tokens, unit="tokens")
        self._answers = ProgressBar(len(questions), resumed, unit="answers")
        self._questions = questions
        self._prints = prints
        self._names_documents = names_documents
        self._computed: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tokens.__exit__()
        self._answers.__exit__()

    def show(self, outcomes: Outcomes) -> None:
        tokens, answers = self._tokens, self._answers
        for index, outcome in outcomes if self._prints else ():
            tokens.hide()
            answers.hide()
            body = _answer(json.loads(outcome.fields), self._names_documents)
            _write(f"{index + 1}. {self._questions[index]}\n{textwrap.indent(body, '   ')}\n\n")
        started = self._executor.started is not None
        computed = sum(worker.stats.computed_prompt_tokens for worker in self._executor.workers)
        new = 0 if self._computed is None else max(0, computed - self._computed)
        self._computed, finished = computed, answers.done + len(outcomes) == answers.total
        tokens.advance(min(new, tokens.total - tokens.done), show=started and not finished)
        answers.advance(len(outcomes), show=started and tokens.done >= tokens.total)


def _answer(fields: dict[str, Any], names_documents: bool) -> str:
    if fields["error"]:
        return f"Error: {fields['error']}"
    if not fields["found"]:
        return str(fields["llm_output"])
    lines = []
    if label := fields.get("predicted_label"):
        lines.append(f"{label.capitalize()} ({fields['label_probs'][label]:.0%})")
    if label != "yes":
        lines.append(fields["llm_output"].strip() or "(The model wrote nothing.)")
    if fields["finish_reason"] == "length":
        lines.append("(Cut off at the token limit.)")
    if fields["quote"]:
        place = _place(fields["passages"][0], names_documents)
        lines.append(f'> "{" ".join(fields["quote"].split())}" ({place})')
    return "\n".join(lines)


def _place(passage: dict[str, Any], names_documents: bool) -> str:
    unit = "line" if passage["page"] is None else "page"
    return f"{unit} {passage[unit]}" + f" of {passage['document']}" * names_documents


def _write(text: str) -> None:
    """Control characters become escapes, so that a terminal does not obey them."""
    show(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n")))
