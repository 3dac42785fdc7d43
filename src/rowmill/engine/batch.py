"""Lays a plan out as the flat arrays that a backend runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from rowmill.backends.step import Ints, Query, Span, Step
from rowmill.engine.group import Branch
from rowmill.engine.scheduler import Plan


@dataclass(frozen=True, slots=True)
class Layout:
    step: Step
    askers: list[Branch]  # whom each of the step's answers is for


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def lay_out(
    plan: Plan[Branch], queries: Iterable[Query], carried: list[int] | None = None
) -> Layout:
    """`queries` has one entry for each output of each chunk."""
    chunks = plan.chunks
    starts = [0, *accumulate(chunk.stop - chunk.start for chunk in chunks)]
    tokens: list[int] = []
    positions: list[int] = []
    outputs: list[int] = []
    askers: list[Branch] = []
    spans: dict[Branch, Span] = {}
    page_tables = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
    for row, chunk, end in zip(page_tables, chunks, starts[1:], strict=True):
        branch = chunk.sequence
        tokens += branch.tokens[chunk.start : chunk.stop] if carried is None else [0]
        positions += range(chunk.start, chunk.stop)
        row[: len(branch.page_ids)] = branch.page_ids
        outputs += range(end - chunk.outputs, end)
        askers += [branch] * chunk.outputs
        if branch.sums and (span := branch.sums.span(chunk.start, chunk.stop, end - chunk.stop)):
            spans[branch] = span
    depth = max(chunk.sequence.depth for chunk in chunks)
    step = Step(
        tokens=ints(tokens),
        positions=ints(positions),
        starts=ints(starts),
        page_tables=page_tables,
        adapters=ints(chunk.sequence.adapter for chunk in chunks),
        copy_from=ints(plan.copies.values()),
        copy_to=ints(plan.copies),
        outputs=ints(outputs),
        queries=tuple(queries),
        carried=None if carried is None else ints(carried),
        spans=tuple(spans.values()),
        depth=None if depth == math.inf else int(depth),
    )
    return Layout(step, [*askers, *spans])
