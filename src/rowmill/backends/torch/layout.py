"""A step as the arrays that the device reads, padded to fixed sizes if a CUDA graph will run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.protocol import Shape
from rowmill.backends.step import Ints, Step
from rowmill.backends.torch.cache import PADDING_STATE, SPARE_PAGES, SPARE_STATES, ZERO_STATE
from rowmill.backends.torch.staging import Arrays, StagingBuffer
from rowmill.backends.weights import Attention

SCAN_BLOCK = 64  # tokens that a recurrent layer takes in one matrix product
_LEAST_COPIES = 256  # slots, in a padded step that does more than decode
_SCAN_STATE_VALUES = 2**25  # in the copies of one layer's states that are advanced together


@dataclass(frozen=True)
class AttentionKind:
    """Layers of one kind share a step's plan."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    causal: bool = True

    @classmethod
    def of(cls, layer: Attention) -> "AttentionKind":
        return cls(layer.heads, layer.kv_heads, layer.head_size, layer.window, layer.causal)

    @property
    def paging(self) -> str:
        """The name of the group that has its slots and copies."""
        return "windowed paging" if self.window else "paging"

    @cache  # noqa: B019 (a model has a few kinds)
    def plan(self, *, final: bool) -> str:
        """The name of the group that has its plan: for every token, or for the outputs."""
        return f"{'final' if final else 'whole'} {self}"


@dataclass(frozen=True)
class QueryRuns:
    """Attention's queries. A run is consecutive tokens of one sequence."""

    first: Ints  # [runs], as indices into the step's tokens
    count: Ints  # [runs]
    position: Ints  # [runs], of each run's first token
    tables: Ints  # [runs, pages]; with `room`, rows of padding may follow
    room: int = 0  # in a padded step that does more than decode: its tokens, padding included


class AttentionPlanner(Protocol):
    shape: Shape
    page_size: int

    def min_table_width(self, kind: AttentionKind) -> int:
        """Pages in the narrowest page table of a padded step."""

    def plan(self, queries: QueryRuns, kind: AttentionKind, *, padded: bool) -> Arrays:
        """If `padded`, the arrays take few shapes for each `room` and shape of the tables."""


def only_decodes(step: Step) -> bool:
    one_each = len(step.tokens) == len(step.outputs) == len(step.adapters)
    copies = len(step.copy_to) + len((step.windowed or step).copy_to)
    return one_each and not copies and not step.spans


def padded_rows(rows: int) -> int:
    """Rounds up to one of a few sizes, so that graphs are few and little work is wasted.

    Past 512, each size is whole tiles of 128 rows.
    """
    if rows <= 32:
        return power_of_two(rows)
    whole = power_of_two(rows)
    stride = max(16, whole // 8) if rows <= 512 else max(128, whole // 16)
    return -(-rows // stride) * stride


def padded_to(values: NDArray[Any], length: int, filler: int = 0) -> NDArray[Any]:
    if len(values) == length:
        return values
    padded = np.full((length, *values.shape[1:]), filler, np.int32)
    padded[: len(values)] = values
    return padded


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lay_out(
    step: Step,
    planner: AttentionPlanner,
    kinds: Sequence[AttentionKind],
    *,
    padded: bool,
    most_sequences: int = 0,
) -> StagingBuffer:
    """Groups: `rows`, those that each kind names, and `scans` if there are recurrent layers.

    A row of padding is token 0 at position 0, and is cached in the spare page. If the step only
    decodes, it is a sequence of its own. Otherwise it attends to nothing, and the step has room for
    `most_sequences` sequences and outputs, or for one a token if that is fewer.
    """
    page_size, (sequences, width) = planner.page_size, step.page_tables.shape
    room = padded_rows(len(step.tokens)) if padded else len(step.tokens)
    mixed = padded and not only_decodes(step)
    runs = room if padded and not mixed else sequences
    height = min(room, most_sequences) if mixed else runs  # of the page tables

    count = padded_to(step.starts[1:] - step.starts[:-1], runs, 1)
    first = count.cumsum(dtype=np.int32) - count
    owners = np.arange(runs).repeat(count)
    tokens = step.tokens
    if step.carried is not None:
        tokens = np.concatenate([step.carried, tokens[len(step.carried) :]])
    rows: Arrays = {"tokens": padded_to(tokens, room), "positions": padded_to(step.positions, room)}
    positions = rows["positions"][: len(owners)]
    if step.adapters.any():
        rows["adapters"] = padded_to(padded_to(step.adapters, runs)[owners], room)
    if step.long is not None:
        rows["long"] = padded_to(padded_to(step.long.astype(np.int32), runs)[owners], room)
    if mixed:  # with as many outputs as tokens, they are picked only at the end
        rows["outputs" if height < room else "picked"] = padded_to(step.outputs, height)
    elif len(step.outputs) < len(step.tokens):
        rows["outputs"] = step.outputs
    groups = {"rows": rows}
    pages, offsets = np.divmod(positions, page_size)
    for kind in kinds:
        paging = (kind.window and step.windowed) or step
        columns = max(planner.min_table_width(kind), power_of_two(width)) if padded else width
        tables = np.zeros((height, columns), np.int32)
        np.add(paging.page_tables, SPARE_PAGES, out=tables[:sequences, :width])
        groups[kind.paging] = writes = {
            "slots": padded_to(tables[owners, pages] * page_size + offsets, room)
        }
        copies = len(paging.copy_to)
        if copies := power_of_two(max(copies, _LEAST_COPIES)) if mixed else copies:
            writes["copy_from"] = padded_to(paging.copy_from + SPARE_PAGES * page_size, copies)
            writes["copy_to"] = padded_to(paging.copy_to + SPARE_PAGES * page_size, copies)
        queries = QueryRuns(first, count, positions[first], tables, room if mixed else 0)
        groups[kind.plan(final=False)] = planner.plan(queries, kind, padded=padded)
        if not padded and len(last := rows.get("outputs", step.outputs[:0])):
            queries = QueryRuns(last, np.ones_like(last), positions[last], tables[owners[last]])
            groups[kind.plan(final=True)] = planner.plan(queries, kind, padded=False)
    if step.states:
        before = padded_to(step.states.before + SPARE_STATES, runs)
        before = np.where(positions[first] == 0, ZERO_STATE, before)
        after = padded_to(step.states.after + SPARE_STATES, runs, PADDING_STATE)
        groups["scans"] = plan_scans(planner.shape, first, count, before, after)
    return StagingBuffer(**groups)


def plan_scans(shape: Shape, first: Ints, count: Ints, before: Ints, after: Ints) -> Arrays:
    """Sequences of like length are scanned together. Each such set has three arrays:

    - sources [runs, length]: its tokens. A short chunk repeats its last.
    - targets [runs, length]: the same, but a repeat is the row after the step's last token
    - runs [3, runs]: the states before, the states after, and the chunks' lengths
    """
    arrays: Arrays = {}
    stride = max(1, _SCAN_STATE_VALUES // max(state.values for state in shape.states))
    sizes = np.ceil(np.log2(count))
    for size in np.unique(sizes):
        alike = np.flatnonzero(sizes == size)
        for runs in np.split(alike, range(stride, len(alike), stride)):
            lengths, index = count[runs, None], len(arrays) // 3
            block = min(SCAN_BLOCK, int(lengths.max()))
            offsets = np.arange(-(-lengths.max() // block) * block)
            arrays[f"sources {index}"] = own = first[runs, None] + np.minimum(offsets, lengths - 1)
            arrays[f"targets {index}"] = np.where(offsets < lengths, own, count.sum())
            arrays[f"runs {index}"] = np.stack([before[runs], after[runs], count[runs]])
    return arrays
