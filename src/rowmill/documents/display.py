"""What a person sees while the questions run: progress, and each answer as it comes."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from rowmill.jobs.progress import progress_bar


class Progress:
    """Counts prompt tokens until they are all computed, and then answers."""

    def __init__(self, tokens: int, answers: int) -> None:
        self._tokens_left = self._tokens = tokens
        self._answers_left = self._answers = answers
        self._stack = ExitStack()
        self._advance: Callable[[int], None] | None = None

    def step(self, tokens: int) -> None:
        tokens = min(tokens, self._tokens_left)
        self._shown()(tokens)
        self._tokens_left -= tokens
        if tokens and not self._tokens_left:
            self.close()

    def answered(self) -> None:
        if self._advance is not None and not self._tokens_left:
            self._advance(1)
        self._answers_left -= 1

    def close(self) -> None:
        """Takes the bar off the terminal, until the next step."""
        self._advance = None
        self._stack.close()

    def _shown(self) -> Callable[[int], None]:
        if self._advance is None:
            if self._tokens_left:
                bar = progress_bar(self._tokens, self._tokens - self._tokens_left, unit="tokens")
            else:
                done = self._answers - self._answers_left
                bar = progress_bar(self._answers, done, unit="answers")
            self._advance = self._stack.enter_context(bar)
        return self._advance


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
        f"{unit}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
        + f" of {document}" * name_documents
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
