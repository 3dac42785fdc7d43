"""The steps that take the most memory. Their sequences all live in page 0 and state 0."""

from dataclasses import replace

import numpy as np

from rowmill.backends.protocol import Shape
from rowmill.backends.step import Draw, Edits, Span, States, Step
from rowmill.backends.torch.sharing import LEAST_SHARED

_ALTERNATIVES = 100
_LONGEST = 32_768  # tokens. Reserving scratch for a longer sequence would leave no KV cache.


def worst_steps(
    shape: Shape, page_size: int, step_tokens: int, sequences: int, adapters: int
) -> list[Step]:
    """A decoder's first two fill the batch. Each query is the kind that takes the most memory."""
    token = np.zeros(1, np.int32)
    allowed = np.full(-(-shape.vocabulary // 32), -1, np.int32)
    edits = Edits(token, 2.0, token, np.ones(1, np.float32), allowed)
    draw = Draw(1.0, top_k=2, top_p=0.5, alternatives=_ALTERNATIVES, edits=edits)

    def step(count: int, length: int, stop: int) -> Step:
        starts = np.arange(count + 1, dtype=np.int32) * length
        return Step(
            tokens=np.zeros(count * length, np.int32),
            positions=np.tile(np.arange(stop - length, stop, dtype=np.int32), count),
            starts=starts,
            page_tables=np.zeros((count, -(-stop // page_size)), np.int32),
            adapters=np.full(count, adapters - 1, np.int32),
            copy_from=token[:0],
            copy_to=token[:0],
            outputs=starts[1:] - 1,
            queries=(draw,) * count,
            states=States(token.repeat(count), token.repeat(count)) if shape.states else None,
        )

    def encoding(count: int, length: int) -> Step:
        sums = np.zeros((1, shape.hidden))
        spans = (Span(i * length, (i + 1) * length, (shape.layers,), sums) for i in range(count))
        whole = step(count, length, length)
        return replace(whole, outputs=token[:0], queries=(), spans=tuple(spans))

    # Attention works in blocks of a bounded size, which these lengths fill.
    sequences = min(sequences, step_tokens)
    length = min(shape.context, step_tokens // sequences)
    if not shape.causal:
        return [encoding(sequences, length), encoding(1, min(shape.context, _LONGEST))]
    steps = [
        step(sequences, 1, min(shape.context, LEAST_SHARED)),  # too short to read its keys once
        step(sequences, length, min(shape.context, length + 256)),
        step(1, min(shape.context, step_tokens, 64), min(shape.context, _LONGEST)),
    ]
    if shape.states:  # many short chunks are scanned a few at a time, but a long one all at once
        steps.append(step(1, min(shape.context, step_tokens), min(shape.context, step_tokens)))
    return steps
