"""A step as the arrays that the device reads, padded to fixed sizes if a CUDA graph will run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rowmill.backends.protocol import Shape
from rowmill.backends.step import Ints, Step
from rowmill.backends.torch.cache import PADDING_STATE, SPARE_PAGES, SPARE_STATES, ZERO_STATE
from rowmill.backends.torch.staging import Arrays, StagingBuffer
from rowmill.backends.weights import Attention

SCAN_BLOCK = 64  # tokens that a recurrent layer takes in one matrix product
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

    def plan(self, *, final: bool) -> str:
        """The name of the group that has its plan: for every token, or for the outputs."""
        return f"{'final' if final else 'whole'} {self}"


@dataclass(frozen=True)
class QueryRuns:
    """Attention's queries. A run is consecutive tokens of one sequence."""

    first: Ints  # [runs], as indices into the step's tokens
    count: Ints  # [runs]
    position: Ints  # [runs], of each run's first token
    tables: Ints  # [runs, pages]


class AttentionPlanner(Protocol):
    shape: Shape
    page_size: int

    def min_table_width(self, kind: AttentionKind) -> int:
        """Pages in the narrowest page table of a padded step."""

    def plan(self, queries: QueryRuns, kind: AttentionKind, *, padded: bool) -> Arrays:
        """If `padded`, the arrays' shapes follow from the shape of `queries.tables` alone."""


def only_decodes(step: Step) -> bool:
    one_each = len(step.tokens) == len(step.outputs) == len(step.adapters)
    copies = len(step.copy_to) + len((step.windowed or step).copy_to)
    return one_each and not copies and not step.spans


def padded_rows(rows: int) -> int:
    """Powers of two up to 32, then four sizes to each doubling: few graphs, and little waste."""
    if rows <= 32:
        return power_of_two(rows)
    stride = max(16, power_of_two(rows) // 8)
    return -(-rows // stride) * stride


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lay_out(
    step: Step, planner: AttentionPlanner, kinds: Sequence[AttentionKind], *, padded: bool
) -> StagingBuffer:
    """Groups: `rows`, those that each kind names, and `scans` if there are recurrent layers.

    A row of padding is token 0 at position 0 of a sequence that lives in the spare page.
    """
    page_size, (sequences, width) = planner.page_size, step.page_tables.shape
    extra = padded_rows(sequences) - sequences if padded else 0

    def pad(values: Ints, filler: int = 0) -> Ints:
        return np.concatenate([values, np.full(extra, filler, np.int32)]) if extra else values

    count, positions = pad(step.starts[1:] - step.starts[:-1], 1), pad(step.positions)
    first = count.cumsum(dtype=np.int32) - count
    owners = np.arange(len(count)).repeat(count)
    rows: Arrays = {
        "tokens": pad(step.tokens if step.carried is None else step.carried),
        "positions": positions,
    }
    if step.adapters.any():
        rows["adapters"] = pad(step.adapters)[owners]
    if step.long is not None:
        rows["long"] = pad(step.long.astype(np.int32))[owners]
    if len(step.outputs) < len(step.tokens):
        rows["outputs"] = step.outputs
    groups = {"rows": rows}
    for kind in kinds:
        paging = (kind.window and step.windowed) or step
        columns = max(planner.min_table_width(kind), power_of_two(width)) if padded else width
        tables = np.zeros((sequences + extra, columns), np.int32)
        tables[:sequences, :width] = paging.page_tables + SPARE_PAGES
        groups[kind.paging] = writes = {
            "slots": tables[owners, positions // page_size] * page_size + positions % page_size
        }
        if len(paging.copy_to):
            writes["copy_from"] = paging.copy_from + SPARE_PAGES * page_size
            writes["copy_to"] = paging.copy_to + SPARE_PAGES * page_size
        queries = QueryRuns(first, count, positions[first], tables)
        groups[kind.plan(final=False)] = planner.plan(queries, kind, padded=padded)
        if len(last := rows.get("outputs", step.outputs[:0])):
            queries = QueryRuns(last, np.ones_like(last), positions[last], tables[owners[last]])
            groups[kind.plan(final=True)] = planner.plan(queries, kind, padded=False)
    if step.states:
        before = np.where(positions[first] == 0, ZERO_STATE, pad(step.states.before + SPARE_STATES))
        after = pad(step.states.after + SPARE_STATES, PADDING_STATE)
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
