"""Paged attention over the tiles of `tiles.py`. Scores, sums and the merge are in float32."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowmill.backends.torch.layout import AttentionKind, power_of_two
from rowmill.backends.torch.staging import Tensors
from rowmill.backends.weights import Attention

# A tile's rows are its tokens times the heads that share a key. 64 is the height of Hopper's
# warpgroup product. A decoding tile wastes most of them, and is bound by memory all the same.
TILE_ROWS = 64
_KEY_BLOCK_BYTES = 2**14  # two stages of keys and of values, and the queries, stay under 99 KiB
_MERGE_BLOCK = 16
# Beyond these, a tile outgrows the 99 KiB of shared memory that every GPU has.
_MAX_HEAD_SIZE = 256
_MAX_HEADS_PER_KEY = 64
# The score of a row that has seen no key yet. Minus infinity would make NaN of exp(top - top).
_FLOOR = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1 / math.log(2))


@triton.jit
def _keys_share(log_sum, sink):
    """What the keys get of a softmax that also has a sink. `log_sum` is theirs, to base 2."""
    return 1 / (1 + tl.exp2(sink * _LOG2_E - log_sum))


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    queries, keys, values, out, partials, log_sums,
    positions, tables, tiles, entries, table_width, scale, cap, sinks,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    group: tl.constexpr = HEADS // KV_HEADS
    tile = tiles + tl.program_id(0) // KV_HEADS * 5
    kv_head = tl.program_id(0) % KV_HEADS
    count = tl.load(tile + 1)
    if count == 0:
        return
    table = tables + tl.load(tile + 2).to(tl.int64) * table_width
    start = tl.load(tile + 3)
    stop = tl.load(tile + 4)

    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    live = rows // group < count
    entry = entries + (tl.load(tile) + rows // group) * 2
    token = tl.load(entry, mask=live, other=0).to(tl.int64)
    head = kv_head * group + rows % group
    position = tl.load(positions + token)
    at = (token * HEADS + head)[:, None] * SIZE + columns
    q = tl.load(queries + at, mask=live[:, None] & (columns < SIZE), other=0.0)

    top = tl.full([ROWS], _FLOOR, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(start, stop, KEYS):
        seen = first + tl.arange(0, KEYS)
        inside = seen < stop
        slot = tl.load(table + seen // PAGE, mask=inside, other=0).to(tl.int64) * PAGE + seen % PAGE
        cached = (slot * KV_HEADS + kv_head)[:, None] * SIZE + columns
        written = inside[:, None] & (columns < SIZE)
        k = tl.load(keys + cached, mask=written, other=0.0)
        v = tl.load(values + cached, mask=written, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if k.dtype == tl.float16:  # an overflow must show, and a softmax would hide minus infinity
            scores = tl.where(tl.abs(scores) < float("inf"), scores, float("nan"))
        if cap is not None:  # tanh(z) is 2 sigmoid(2 z) - 1
            scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)
        visible = inside[None, :]
        if CAUSAL:
            visible = visible & (seen[None, :] <= position[:, None])
        if WINDOW is not None:
            visible = visible & (seen[None, :] > position[:, None] - WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        mass = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(top - higher)
        total = total * fade + tl.sum(mass, 1)
        mixed = tl.dot(mass.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        top = higher

    total = tl.where(total == 0, 1.0, total)  # a split may lie wholly ahead of an early row
    mixed = mixed / total[:, None]
    partial = tl.load(entry + 1, mask=live, other=-1).to(tl.int64)
    if sinks is not None:  # a partial result meets its sink in the merge
        share = _keys_share(top + tl.log2(total), tl.load(sinks + head))
        mixed = mixed * tl.where(partial < 0, share, 1.0)[:, None]
    whole = (live & (partial < 0))[:, None] & (columns < SIZE)
    tl.store(out + at, mixed.to(out.dtype.element_ty), mask=whole)
    own = partial * HEADS + head
    part = (partial >= 0)[:, None] & (columns < SIZE)
    tl.store(partials + own[:, None] * SIZE + columns, mixed, mask=part)
    tl.store(log_sums + own, top + tl.log2(total), mask=partial >= 0)


@triton.jit
def _merge(
    partials, log_sums, out, merges, sinks,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    merge = merges + tl.program_id(0) * 3
    head = tl.program_id(1)
    count = tl.load(merge + 2)
    if count == 0:
        return
    first = tl.load(merge + 1).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    # Each of PARTS lanes folds its own share of the parts, and the lanes are folded at the end.
    top = tl.full([PARTS], _FLOOR, tl.float32)
    total = tl.zeros([PARTS], tl.float32)
    mixed = tl.zeros([PARTS, COLUMNS], tl.float32)
    for done in range(0, count, PARTS):
        parts = done + tl.arange(0, PARTS)
        own = (first + parts) * HEADS + head
        log_sum = tl.load(log_sums + own, mask=parts < count, other=float("-inf"))
        inside = (parts < count)[:, None] & (columns < SIZE)[None, :]
        part = tl.load(partials + own[:, None] * SIZE + columns[None, :], mask=inside, other=0.0)
        higher = tl.maximum(top, log_sum)
        weight = tl.exp2(log_sum - higher)
        fade = tl.exp2(top - higher)
        total = total * fade + weight
        mixed = mixed * fade[:, None] + part * weight[:, None]
        top = higher
    share = tl.exp2(top - tl.max(top, 0))
    result = tl.sum(mixed * share[:, None], 0) / tl.sum(total * share, 0)
    if sinks is not None:
        result *= _keys_share(
            tl.max(top, 0) + tl.log2(tl.sum(total * share, 0)), tl.load(sinks + head)
        )
    at = (tl.load(merge).to(tl.int64) * HEADS + head) * SIZE + columns
    tl.store(out + at, result.to(out.dtype.element_ty), mask=columns < SIZE)


def fits(kind: AttentionKind) -> bool:
    return kind.head_size <= _MAX_HEAD_SIZE and kind.heads <= _MAX_HEADS_PER_KEY * kind.kv_heads


def tile_rows(heads_per_key: int, head_size: int) -> int:
    """A wide head takes fewer rows, to leave its float32 queries room in shared memory."""
    return max(power_of_two(heads_per_key), TILE_ROWS if head_size <= 128 else TILE_ROWS // 2)


def attend(
    q: Tensor,
    attention: Attention,
    sinks: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    plan: Tensors,
    page_size: int,
) -> Tensor:
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    tables, tiles, entries, merges = (plan[n] for n in ("tables", "tiles", "entries", "merges"))
    out = q.new_empty(len(q), heads * size)
    parts = len(entries) if len(merges) else 1
    partials = q.new_empty(parts, heads, size, dtype=torch.float32)
    log_sums = q.new_empty(parts, heads, dtype=torch.float32)
    columns = max(16, power_of_two(size))
    keys = min(64, _KEY_BLOCK_BYTES // (columns * q.itemsize))
    _attend[(len(tiles) * kv_heads,)](
        q, cache[0], cache[1], out, partials, log_sums,
        positions, tables, tiles, entries, tables.shape[1], attention.scale / math.log(2),
        attention.cap / math.log(2) if attention.cap else None, sinks,
        heads, kv_heads, size, page_size, tile_rows(heads // kv_heads, size), keys, columns,
        attention.window, attention.causal, num_warps=4, num_stages=3 if q.itemsize == 2 else 1,
    )  # fmt: skip
    if len(merges):
        _merge[len(merges), heads](
            partials, log_sums, out, merges, sinks, heads, size, _MERGE_BLOCK, columns, num_warps=2
        )
    return out
