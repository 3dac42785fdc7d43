"""Log-probabilities, in the chat's shape and in the completion's."""

import codecs
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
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


def table(tokenizer: Tokenizer, chosen: Sequence[Choice], offset: int = 0) -> dict[str, list[Any]]:
    def by_text(choice: Choice) -> dict[str, float]:
        scores: dict[str, float] = {}
        candidates: list[Candidate | Choice] = [*choice.alternatives, choice]
        for each in candidates:  # of two that read alike, the likelier stays
            scores.setdefault(token_text(tokenizer, each.token), _finite(each.logprob))
        return scores

    tokens = [token_text(tokenizer, choice.token) for choice in chosen]
    return {
        "tokens": tokens,
        "token_logprobs": [_finite(choice.logprob) for choice in chosen],
        "top_logprobs": list(map(by_text, chosen)),
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }


def prompt_table(
    tokenizer: Tokenizer, prompt: Sequence[int], text: str, chosen: Sequence[Choice]
) -> dict[str, list[Any]]:
    """Nothing comes before the first token, so it has no score, and `chosen` lacks it."""
    rest = table(tokenizer, chosen)
    decoder, offsets = codecs.getincrementaldecoder("utf-8")("replace"), [0]
    for token in prompt[:-1]:
        # The text lacks a start token that was added, and the space that SentencePiece adds.
        piece = decoder.decode(tokenizer.token_bytes(token))
        spelled = [p for p in (piece, piece.removeprefix(" ")) if text.startswith(p, offsets[-1])]
        offsets.append(offsets[-1] + (len(spelled[0]) if spelled else 0))
    return {
        "tokens": [token_text(tokenizer, prompt[0]), *rest["tokens"]],
        "token_logprobs": [None, *rest["token_logprobs"]],
        "top_logprobs": [None, *rest["top_logprobs"]],
        "text_offset": offsets,
    }


def token_text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace")


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
