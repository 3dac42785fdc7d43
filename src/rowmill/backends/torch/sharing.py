"""Finds the keys that several sequences of a step have in the same pages, to read them once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.torch.layout import QueryRuns

Indices = NDArray[Any]

LEVELS = 2  # of sharing, such as a document and then a question with many samples
LEAST_SHARED = 128  # keys; fewer cost less to read again than to merge
LONGEST_SHARING_RUN = 64  # tokens; a longer run has enough queries of its own


@dataclass(frozen=True)
class Segments:
    """Ranges of keys, each read by some runs. No run is in two of them."""

    members: Indices  # the runs of all segments, end to end
    sizes: Indices  # [segments]: how many runs each has
    rows: Indices  # [segments]: a row of the tables that has its pages
    starts: Indices  # [segments]: its first key
    stops: Indices  # [segments]


def find_shared(
    queries: QueryRuns, window: int | None, page_size: int
) -> tuple[list[Segments], Indices]:
    """The segments of each level, and how many of each run's pages are in one."""
    least = -(-LEAST_SHARED // page_size)
    past = np.where(queries.count <= LONGEST_SHARING_RUN, queries.position // page_size, 0)
    if window:  # a run that has outgrown it no longer reads the start of its table
        past[queries.position + queries.count > window] = 0
    depth = np.zeros(len(past), np.int64)
    levels: list[Segments] = []
    for _ in range(LEVELS):
        (order,) = (past >= depth + least).nonzero()
        if len(order) < 2:
            break
        pages = queries.tables[order, depth[order] + (least - 1)]
        if len(set(pages.tolist())) == len(pages):
            break
        order = order[pages.argsort(kind="stable")]
        tables, above, below = queries.tables[order], order[:-1], order[1:]
        differs = tables[:-1] != tables[1:]
        differs[:, -1] = True  # the last page is never wholly past
        common = np.minimum(differs.argmax(axis=1), np.minimum(past[above], past[below]))
        joined = (common >= depth[below] + least) & (depth[above] == depth[below])
        if not joined.any():
            break
        leaders = np.flatnonzero(np.append(True, ~joined))
        sizes = np.diff(leaders, append=len(order))
        limits = np.append(np.where(joined, common, tables.shape[1]), tables.shape[1])
        shared = sizes > 1
        ends, rows = np.minimum.reduceat(limits, leaders)[shared], order[leaders[shared]]
        members, sizes = order[shared.repeat(sizes)], sizes[shared]
        levels.append(Segments(members, sizes, rows, depth[rows] * page_size, ends * page_size))
        depth[members] = ends.repeat(sizes)
    return levels, depth


def spread(counts: Indices) -> tuple[Indices, Indices]:
    """For counts 2, 3: the owners 0, 0, 1, 1, 1 and the offsets 0, 1, 0, 1, 2."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
