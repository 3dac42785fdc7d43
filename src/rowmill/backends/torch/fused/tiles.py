"""Cuts a step's attention into tiles: some queries, against a range of one sequence's keys.

Sequences that begin with the same pages put their queries into the same tiles for those pages.
Long ranges are split, so that even one sequence fills the GPU. A query that is in several tiles
gets a partial result from each, and those are merged. All of this runs on the host for every step,
so nothing here loops over the sequences.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.torch.layout import AttentionKind, QueryRuns
from rowmill.backends.torch.staging import Arrays

Indices = NDArray[Any]

LEVELS = 2  # of sharing, such as a document and then a question with many samples
LEAST_SHARED = 128  # keys; fewer cost less to read again than to merge
LEAST_SPLIT = 128  # keys; a multiple of the kernel's block
LONGEST_SHARING_RUN = 64  # tokens; a longer run fills its own tiles


def plan_tiles(
    queries: QueryRuns,
    kind: AttentionKind,
    page_size: int,
    tile_tokens: int,
    wanted: int,
    *,
    padded: bool,
) -> Arrays:
    """`wanted` tiles would fill the GPU. The result has:

    - tables [runs, pages]
    - tiles [tiles, 5]: first entry, entries, row of the tables, first key, end of the keys
    - entries [entries, 2]: a token, and its row of the partial results or -1 if it is whole
    - merges [merges, 3]: a token, its first row of the partial results, and how many it has

    Padding is zeros, which is no work.
    """
    members, sizes, rows, starts, stops = _segments(queries, kind.window, page_size)
    counts = queries.count[members]
    run, offset = _spread(counts)
    tokens = queries.first[members][run] + offset
    positions = queries.position[members][run] + offset
    lengths = np.add.reduceat(counts, sizes.cumsum() - sizes)  # each segment's tokens

    segment, index = _spread(-(-lengths // tile_tokens))
    first = (lengths.cumsum() - lengths)[segment] + index * tile_tokens
    count = np.minimum(tile_tokens, lengths[segment] - index * tile_tokens)
    row, start, stop = rows[segment], starts[segment], stops[segment]
    if kind.causal:
        stop = np.minimum(stop, positions[first + count - 1] + 1)
    if kind.window:
        start = np.maximum(start, positions[first] - kind.window + 1)

    split = -(-int((stop - start).sum()) // (wanted * LEAST_SPLIT)) * LEAST_SPLIT
    tile, index = _spread(-(-(stop - start) // split))
    first, count, row = first[tile], count[tile], row[tile]
    start = start[tile] + index * split
    stop = np.minimum(stop[tile], start + split)

    tile, offset = _spread(count)
    entries, merges = _partials(tokens[first[tile] + offset])
    tiles = np.stack([count.cumsum() - count, count, row, start, stop], axis=1)
    tiles = tiles[np.argsort(start - stop, kind="stable")]  # longest first, to balance the GPU
    if padded:
        # A shared segment has two runs or more, and splitting adds at most `wanted` tiles.
        runs = len(queries.count)
        shared_tiles = LEVELS * (runs // 2 if tile_tokens > 1 else runs)
        tiles = _padded(tiles, runs + shared_tiles + wanted)
        entries = _padded(entries, runs * (1 + LEVELS) + wanted * min(runs, tile_tokens))
        merges = _padded(merges, runs)
    return {"tables": queries.tables, "tiles": tiles, "entries": entries, "merges": merges}


def _segments(queries: QueryRuns, window: int | None, page_size: int) -> list[Indices]:
    """Ranges of keys, each read by some runs.

    Returns the runs of all segments end to end, then each segment's number of runs, row of the
    tables, first key and end of the keys.
    """
    runs, least = np.arange(len(queries.count)), -(-LEAST_SHARED // page_size)
    past = np.where(queries.count <= LONGEST_SHARING_RUN, queries.position // page_size, 0)
    if window:  # a run that has outgrown it no longer reads the start of its table
        past[queries.position + queries.count > window] = 0
    depth = np.zeros_like(runs)  # each run's pages that are in a shared segment
    found = []
    for _ in range(LEVELS):
        order = np.flatnonzero(past >= depth + least)
        if len(order) < 2:
            break
        order = order[np.argsort(queries.tables[order, depth[order] + least - 1], kind="stable")]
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
        found.append((members, sizes, rows, depth[rows] * page_size, ends * page_size))
        depth[members] = ends.repeat(sizes)
    own = (runs, np.ones_like(runs), runs, depth * page_size, queries.position + queries.count)
    return [np.concatenate(column) for column in zip(*found, own, strict=True)]


def _partials(tokens: Indices) -> tuple[Indices, Indices]:
    """Give the entries of each token that has several their own adjacent rows."""
    counts = np.bincount(tokens)
    several = np.flatnonzero(counts > 1)
    partial = np.flatnonzero(counts[tokens] > 1)
    rows = np.full(len(tokens), -1)
    rows[partial[np.argsort(tokens[partial], kind="stable")]] = np.arange(len(partial))
    counts = counts[several]
    merges = np.stack([several, counts.cumsum() - counts, counts], axis=1)
    return np.stack([tokens, rows], axis=1), merges


def _spread(counts: Indices) -> tuple[Indices, Indices]:
    """For counts 2, 3: the owners 0, 0, 1, 1, 1 and the offsets 0, 1, 0, 1, 2."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _padded(table: Indices, rows: int) -> Indices:
    padded = np.zeros((rows, table.shape[1]), np.int32)
    padded[: len(table)] = table
    return padded
