"""Cuts a step's attention into blocks, each of which the plain kernels take as one batched product.

A piece is some tokens against a range of one sequence's pages. Pieces of like size make a block.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from rowmill.backends.step import Ints
from rowmill.backends.torch.layout import AttentionKind, QueryRuns, power_of_two
from rowmill.backends.torch.sharing import Indices, Segments, find_shared, spread
from rowmill.backends.torch.staging import Arrays

_RUN_TOKENS = 256  # a longer run is cut up, so that few masked scores are computed


@dataclass(frozen=True, slots=True)
class _QuerySpan:
    run: int  # whose page table it reads
    tokens: Sequence[int]
    skipped: int  # pages behind the window, or of a shared prefix
    width: int  # pages after those
    stop: int  # the end of its keys


def plan_blocks(
    queries: QueryRuns,
    kind: AttentionKind,
    page_size: int,
    least_width: int,
    scratch_values: int,
    *,
    padded: bool,
) -> Arrays:
    """Temporaries keep to `scratch_values`. A padded step's widths start at `least_width` pages.

    For each block, the result has these arrays, with its number after their names:

    - tokens [pieces, length]
    - pages [pieces, width]
    - skipped [pieces]: the keys before those pages. Only with a window or a shared prefix.
    - last [pieces]: the last key that any token sees. Only in an encoder or a shared prefix.

    If it also has `shared`, a token can be in several blocks, once in each.
    """
    levels, depth = find_shared(queries, kind.window, page_size)
    arrays: Arrays = {"shared": np.zeros(1, np.int32)} if levels else {}
    blocks = count()
    fixed_width = _padded_width(queries, depth, kind, page_size, least_width) if padded else None
    own = _own_pieces(queries, depth, kind, page_size, scratch_values, fixed_width)
    prefixes = (_shared_pieces(queries, level, kind, page_size, scratch_values) for level in levels)
    for pieces in (*prefixes, own):
        alike: defaultdict[tuple[int, int], list[_QuerySpan]] = defaultdict(list)
        for piece in pieces:
            alike[power_of_two(len(piece.tokens)), power_of_two(piece.width)].append(piece)
        for size in sorted(alike):
            some, shared = alike[size], pieces is not own
            length, width = max(len(p.tokens) for p in some), max(p.width for p in some)
            if padded and shared:
                length, width = size
            each = max(length * kind.heads, kind.kv_heads * kind.head_size)
            stride = max(1, scratch_values // (each * width * page_size))
            for start, block in zip(range(0, len(some), stride), blocks, strict=False):
                part = some[start : start + stride]
                if padded and shared:
                    part += part[-1:] * (min(stride, power_of_two(len(part))) - len(part))
                made = _block(part, queries.tables, length, width, page_size)
                if not (kind.window or levels):
                    del made["skipped"]
                if kind.causal and not shared:
                    del made["last"]
                arrays |= {f"{name} {block}": array for name, array in made.items()}
    return arrays


def _padded_width(
    queries: QueryRuns, depth: Indices, kind: AttentionKind, page_size: int, least: int
) -> int:
    """The pages that every run of a padded step reads, after the `depth` that it shares."""
    pages = -(-(queries.position + queries.count) // page_size) - depth
    widest = max(least, power_of_two(int(pages.max())))
    # A window's pages are enough for one token, which is all that such a run has.
    return min(widest, kind.window // page_size + 2) if kind.window else widest


def _own_pieces(
    queries: QueryRuns,
    depth: Indices,
    kind: AttentionKind,
    page_size: int,
    scratch_values: int,
    fixed_width: int | None,
) -> Iterator[_QuerySpan]:
    """Each run against the keys that it does not share, which follow `depth` pages."""
    columns = (array.tolist() for array in (queries.first, queries.count, queries.position, depth))
    for run, (first, total, position, shared) in enumerate(zip(*columns, strict=True)):
        most = scratch_values // (kind.heads * (position + total))
        stride = max(1, min(_RUN_TOKENS, most))
        for start in range(0, total, stride):
            end = min(start + stride, total)
            oldest = position + start - kind.window + 1 if kind.window else 0
            skipped = max(shared, oldest // page_size)
            stop = position + (end if kind.causal else total)
            width = fixed_width or -(-stop // page_size) - skipped
            yield _QuerySpan(run, range(first + start, first + end), skipped, width, stop)


def _shared_pieces(
    queries: QueryRuns, level: Segments, kind: AttentionKind, page_size: int, scratch_values: int
) -> Iterator[_QuerySpan]:
    """The tokens of all a segment's runs together, against its keys."""
    counts = queries.count[level.members]
    run, offset = spread(counts)
    tokens = (queries.first[level.members][run] + offset).tolist()
    ends = counts.cumsum()[level.sizes.cumsum() - 1].tolist()
    columns = (array.tolist() for array in (level.rows, level.starts, level.stops))
    for (first, end), row, start, stop in zip(pairwise([0, *ends]), *columns, strict=True):
        stride = max(1, scratch_values // (kind.heads * (stop - start)))
        skipped, width = start // page_size, (stop - start) // page_size
        for at in range(first, end, stride):
            yield _QuerySpan(row, tokens[at : min(at + stride, end)], skipped, width, stop)


def _block(
    pieces: list[_QuerySpan], tables: Ints, length: int, width: int, page_size: int
) -> Arrays:
    runs, skipped, stops = np.array([(p.run, p.skipped, p.stop) for p in pieces]).T
    columns = np.minimum(skipped[:, None] + np.arange(width), tables.shape[1] - 1)
    # A short piece repeats its last token, which is then written twice with one value.
    tokens = [[*p.tokens, *[p.tokens[-1]] * (length - len(p.tokens))] for p in pieces]
    return {
        "tokens": np.array(tokens),
        "pages": tables[runs[:, None], columns],
        "skipped": skipped * page_size,
        "last": stops - 1,
    }
