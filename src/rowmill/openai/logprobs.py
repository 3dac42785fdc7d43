"""Log-probabilities, in the chat's shape and in the completion's."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rowmill.backends.choice import Candidate, Choice
from rowmill.text.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0  # OpenAI's spelling of minus infinity, which JSON lacks


def entries(tokenizer: Tokenizer, chosen: Iterable[Choice]) -> list[dict[str, Any]]:
    def scored(candidate: Candidate | Choice) -> dict[str, Any]:
        spelling = tokenizer.token_bytes(candidate.token)
        return {
            "token": spelling.decode(errors="replace"),
            "logprob": _finite(candidate.logprob),
            "bytes": list(spelling),
        }

    return [scored(c) | {"top_logprobs": list(map(scored, c.alternatives))} for c in chosen]


def table(
    tokenizer: Tokenizer, chosen: Sequence[Choice], offset: int = 0, first: int | None = None
) -> dict[str, Any]:
    """`first` is the token that opens a prompt. Nothing comes before it, so it has no score."""

    def by_text(choice: Choice) -> dict[str, float]:
        scores: dict[str, float] = {}
        for each in (*choice.alternatives, choice):  # of two that read alike, the likelier stays
            scores.setdefault(token_text(tokenizer, each.token), _finite(each.logprob))
        return scores

    opening = [] if first is None else [first]
    tokens = [token_text(tokenizer, t) for t in (*opening, *(c.token for c in chosen))]
    offsets = []
    for token in tokens:
        offsets.append(offset)
        offset += len(token)
    unscored = [None] * len(opening)
    return {
        "tokens": tokens,
        "token_logprobs": [*unscored, *(_finite(c.logprob) for c in chosen)],
        "top_logprobs": [*unscored, *map(by_text, chosen)],
        "text_offset": offsets,
    }


def token_text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace")


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
