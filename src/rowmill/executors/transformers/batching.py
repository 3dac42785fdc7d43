"""Which waiting sequences to run together."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.engine.group import Branch

_MOST_PADDING = 0.25  # of the tokens that a row will have


@dataclass(frozen=True)
class Limits:
    rows: int
    prompt_tokens: int  # of a batch's first pass, padding included
    cached_tokens: int | None  # of a batch at its longest
    pads: bool


def prefill_length(branch: Branch) -> int:
    """How many tokens lead up to the first logits that the branch needs."""
    return branch.first_output + 1


def tokens_to_come(branch: Branch) -> int:
    """At most. Tokens that are scored are fed one a step, as if they were drawn."""
    request = branch.group.request
    if not branch.generates:
        return len(branch.tokens) - branch.first_output
    return request.sampling.max_new_tokens - (len(branch.tokens) - len(request.prompt))


def next_batch(waiting: Sequence[Branch], limits: Limits) -> list[Branch]:
    """The first in line, so that none starves, and those that are nearest to it in length."""
    first = waiting[0]
    alike = [branch for branch in waiting[1:] if branch.adapter == first.adapter]
    alike.sort(key=lambda branch: abs(prefill_length(branch) - prefill_length(first)))
    batch, steps = [first], tokens_to_come(first)
    shortest = longest = prefill_length(first)
    for branch in alike[: limits.rows - 1]:
        length = prefill_length(branch)
        shortest, longest = min(shortest, length), max(longest, length)
        rows, steps = len(batch) + 1, max(steps, tokens_to_come(branch))
        most_padding = _MOST_PADDING * (longest + steps) if limits.pads else 0
        if longest - shortest > most_padding or rows * longest > limits.prompt_tokens:
            break
        if limits.cached_tokens is not None and rows * (longest + steps) > limits.cached_tokens:
            break
        batch.append(branch)
    return batch
