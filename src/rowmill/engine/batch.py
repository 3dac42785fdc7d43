"""Lays a plan out as the flat arrays that a backend runs."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from rowmill.backends.step import Ints, Query, Step
from rowmill.engine.scheduler import Plan
from rowmill.engine.waiting import S


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def lay_out(plan: Plan[S], queries: Iterable[Query], carried: list[int] | None = None) -> Step:
    """`queries` has one entry for each chunk that is its sequence's last."""
    chunks = plan.chunks
    starts = [0, *accumulate(chunk.stop - chunk.start for chunk in chunks)]
    tokens: list[int] = []
    positions: list[int] = []
    page_tables = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
    for row, chunk in zip(page_tables, chunks, strict=True):
        sequence = chunk.sequence
        tokens += sequence.tokens[chunk.start : chunk.stop] if carried is None else [0]
        positions += range(chunk.start, chunk.stop)
        row[: len(sequence.page_ids)] = sequence.page_ids
    return Step(
        tokens=ints(tokens),
        positions=ints(positions),
        starts=ints(starts),
        page_tables=page_tables,
        adapters=ints(chunk.sequence.adapter for chunk in chunks),
        copy_from=ints(plan.copies.values()),
        copy_to=ints(plan.copies),
        outputs=ints(end - 1 for end, chunk in zip(starts[1:], chunks, strict=True) if chunk.last),
        queries=tuple(queries),
        carried=None if carried is None else ints(carried),
    )
