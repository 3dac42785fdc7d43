"""Cuts a step's attention into tiles: some queries, against a range of one sequence's keys.

Sequences that begin with the same pages put their queries into the same tiles for those pages.
Long ranges are split, so that even one sequence fills the GPU. A query that is in several tiles
gets a partial result from each, and those are merged. All of this runs on the host for every step,
so nothing here loops over the sequences.
"""

import numpy as np

from rowmill.backends.torch.layout import AttentionKind, QueryRuns, padded_to
from rowmill.backends.torch.sharing import LEVELS, Indices, find_shared, spread
from rowmill.backends.torch.staging import Arrays

LEAST_SPLIT = 128  # keys; a multiple of the kernel's block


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
    levels, depth = find_shared(queries, kind.window, page_size)
    members = rows = np.arange(len(depth))
    lengths, starts, stops = queries.count, depth * page_size, queries.position + queries.count
    for level in levels:  # each run's own keys are a segment too
        own = np.add.reduceat(queries.count[level.members], level.sizes.cumsum() - level.sizes)
        members, lengths = np.append(members, level.members), np.append(lengths, own)
        rows, starts = np.append(rows, level.rows), np.append(starts, level.starts)
        stops = np.append(stops, level.stops)
    run, offset = spread(queries.count[members])
    tokens = queries.first[members][run] + offset
    positions = queries.position[members][run] + offset

    segment, index = spread(-(-lengths // tile_tokens))
    first = (lengths.cumsum() - lengths)[segment] + index * tile_tokens
    count = np.minimum(tile_tokens, lengths[segment] - index * tile_tokens)
    row, start, stop = rows[segment], starts[segment], stops[segment]
    if kind.causal:
        stop = np.minimum(stop, positions[first + count - 1] + 1)
    if kind.window:
        start = np.maximum(start, positions[first] - kind.window + 1)

    split = -(-int((stop - start).sum()) // (wanted * LEAST_SPLIT)) * LEAST_SPLIT
    if splits := (stop - start).max() > split:
        tile, index = spread(-(-(stop - start) // split))
        first, count, row = first[tile], count[tile], row[tile]
        start = start[tile] + index * split
        stop = np.minimum(stop[tile], start + split)
        tile, offset = spread(count)
        tokens = tokens[first[tile] + offset]
        first = count.cumsum() - count
    if merged := bool(levels or splits):
        entries, merges = _partials(tokens)
    else:
        entries, merges = np.full((len(tokens), 2), -1), np.zeros((0, 3), np.int32)
        entries[:, 0] = tokens
    tiles = np.array([first, count, row, start, stop]).T
    tiles = tiles[(start - stop).argsort(kind="stable")]  # longest first, to balance the GPU
    if padded:
        # A shared segment has two runs or more, so a level's tiles are at most half its runs. With
        # tiles of one token that is all of them, and with two it is two thirds: three runs take two
        # tiles. Splitting adds at most `wanted` tiles.
        runs = len(queries.tables)
        room = queries.room or runs
        full = room // tile_tokens if queries.room else 0  # the others each end a segment
        most_tiles, most_entries, most_merges = runs + full, room, 0
        if merged or not queries.room:  # decoding keeps to one form
            most_tiles += LEVELS * (full + 2 * runs // min(4, tile_tokens + 1)) + wanted
            most_entries += LEVELS * room + wanted * min(room, tile_tokens)
            most_merges = room
        tiles, entries = padded_to(tiles, most_tiles), padded_to(entries, most_entries)
        merges = padded_to(merges, most_merges)
    return {"tables": queries.tables, "tiles": tiles, "entries": entries, "merges": merges}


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
