"""Lays a plan out as the flat arrays that a backend runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from rowmill.backends.step import Ints, Paging, Query, Span, States, Step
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
    long = [chunk.sequence.long for chunk in chunks]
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
        windowed=_windowed(plan, page_tables) if chunks[0].sequence.windowed_ids else None,
        states=States(ints(plan.states_before), ints(plan.states_after))
        if plan.states_after
        else None,
        long=np.array(long) if any(long) else None,
        depth=None if depth == math.inf else int(depth),
    )
    return Layout(step, [*askers, *spans])


def _windowed(plan: Plan[Branch], page_tables: Ints) -> Paging:
    tables = np.zeros_like(page_tables)
    for row, chunk in zip(tables, plan.chunks, strict=True):
        row[: len(chunk.sequence.windowed_ids)] = chunk.sequence.windowed_ids
    return Paging(tables, ints(plan.windowed_copies.values()), ints(plan.windowed_copies))
