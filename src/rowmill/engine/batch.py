"""Lays a plan out as the flat arrays that a backend runs."""

import math
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.step import Ints, Paging, Query, QueryBatch, Span, States, Step
from rowmill.engine.generation import Sampler, next_uniforms
from rowmill.engine.group import Branch
from rowmill.engine.plan import Copies, Plan


@dataclass(frozen=True, slots=True)
class Layout:
    step: Step
    query_owners: list[Branch]  # for each of the step's queries
    span_owners: list[Branch]  # for each of its spans


def ints(values: Collection[int]) -> Ints:
    return np.fromiter(values, np.int32, len(values))


def queries_of(plan: Plan[Branch]) -> list[Query]:
    """One for each output of each chunk."""
    return [q for c in plan.chunks if c.outputs for q in c.sequence.queries(c.outputs)]


def batch_of_queries(plan: Plan[Branch], query_owners: list[Branch]) -> QueryBatch:
    """`queries_of` for a backend that overlaps. Samplers with equal settings share one Draw."""
    samplers = cast(list[Sampler], plan.carried)
    queries: list[Query] = [s.draw or s.edited_draw() for s in samplers]
    rows = list(range(len(samplers)))
    for chunk in plan.chunks:
        if chunk.outputs and chunk.sequence.generates:
            rows.append(len(queries))
            sampler = cast(Sampler, chunk.sequence)
            queries.append(sampler.draw or sampler.edited_draw())
        elif chunk.outputs:
            queries += chunk.sequence.queries(chunk.outputs)  # none of these is drawn at random
    samplers = samplers + [cast(Sampler, query_owners[row]) for row in rows[len(samplers) :]]
    uniforms = np.zeros(len(queries))
    uniforms[slice(None) if len(rows) == len(queries) else rows] = next_uniforms(samplers)
    histories = {row: s.history for row, s in zip(rows, samplers, strict=True) if s.history}
    return QueryBatch(queries, uniforms, histories)


def lay_out(
    plan: Plan[Branch], page_size: int, queries: Iterable[Query] = (), carried: Sequence[int] = ()
) -> Layout:
    """`carried` is as in a Step, for the plan's carried sequences."""
    branches, query_owners = list(plan.carried), list(plan.carried)
    tokens, outputs = [0] * len(carried), list(range(len(carried)))
    starts = list(range(len(carried) + 1))
    stops = [branch.computed for branch in branches]
    spans: dict[Branch, Span] = {}
    depth = math.inf if carried else 0
    for chunk in plan.chunks:
        branch = chunk.sequence
        branches.append(branch)
        tokens += branch.tokens[chunk.start : chunk.stop]
        starts.append(end := len(tokens))
        stops.append(chunk.stop)
        outputs += range(end - chunk.outputs, end)
        query_owners += [branch] * chunk.outputs
        depth = depth if depth > branch.depth else branch.depth
        if branch.sums and (span := branch.sums.span(chunk.start, chunk.stop, end - chunk.stop)):
            spans[branch] = span
    bounds, lengths = ints(starts), ints(stops)
    shifts = (lengths - bounds[1:]).repeat(bounds[1:] - bounds[:-1])
    pages = (lengths + (page_size - 1)) // page_size
    used = np.arange(pages.max()) < pages[:, None]
    roots = adapters = ints([branch.root for branch in branches])
    if (long := roots < 0).any():
        adapters = ints([branch.adapter for branch in branches])
    windowed = None
    if branches[0].windowed_ids:
        tables = _page_tables([branch.windowed_ids for branch in branches], used)
        windowed = Paging(tables, *_copies(plan.windowed_copies, page_size))
    copy_from, copy_to = _copies(plan.copies, page_size)
    step = Step(
        tokens=ints(tokens),
        positions=shifts + np.arange(len(tokens), dtype=np.int32),
        starts=bounds,
        page_tables=_page_tables([branch.page_ids for branch in branches], used),
        adapters=adapters,
        copy_from=copy_from,
        copy_to=copy_to,
        outputs=ints(outputs),
        queries=tuple(queries),
        carried=ints(carried) if carried else None,
        spans=tuple(spans.values()),
        windowed=windowed,
        states=States(ints(plan.states_before), ints(plan.states_after))
        if plan.states_after
        else None,
        long=long if long.any() else None,
        depth=None if depth == math.inf else int(depth),
    )
    return Layout(step, query_owners, list(spans))


def _page_tables(rows: "list[array[int]]", used: NDArray[np.bool_]) -> Ints:
    """Each sequence keeps its own row up to date, so a step only joins their bytes."""
    tables = np.zeros(used.shape, np.int32)
    tables[used] = np.frombuffer(b"".join(rows), np.int32)
    return tables


def _copies(copies: Copies, page_size: int) -> tuple[Ints, Ints]:
    """The slots to read, and those to fill."""
    sources = np.frombuffer(bytearray().join(copies.values()), np.int32)
    if not copies:
        return sources, sources
    counts = ints(list(map(len, copies.values())))
    firsts = ints(copies) * page_size - (counts.cumsum(dtype=np.int32) - counts)
    return sources, firsts.repeat(counts) + np.arange(len(sources), dtype=np.int32)
