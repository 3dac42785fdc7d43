"""A step as the arrays that the device reads, padded to fixed sizes if a CUDA graph will run it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rowmill.backends.step import Ints, Step
from rowmill.backends.torch.cache import SPARE_PAGES
from rowmill.backends.torch.staging import Arrays, StagingBuffer


@dataclass(frozen=True)
class QueryRuns:
    """Attention's queries. A run is consecutive tokens of one sequence."""

    first: Ints  # [runs], as indices into the step's tokens
    count: Ints  # [runs]
    position: Ints  # [runs], of each run's first token
    tables: Ints  # [runs, pages]


class AttentionPlanner(Protocol):
    min_table_width: int  # pages in the narrowest page table of a padded step

    def plan(self, queries: QueryRuns, *, padded: bool) -> Arrays:
        """If `padded`, the arrays' shapes follow from the shape of `queries.tables` alone."""


def only_decodes(step: Step) -> bool:
    one_each = len(step.tokens) == len(step.outputs) == len(step.adapters)
    return one_each and not len(step.copy_to) and not step.spans


def padded_rows(rows: int) -> int:
    """Powers of two up to 32, then four sizes to each doubling: few graphs, and little waste."""
    if rows <= 32:
        return power_of_two(rows)
    stride = max(16, power_of_two(rows) // 8)
    return -(-rows // stride) * stride


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lay_out(
    step: Step, page_size: int, planner: AttentionPlanner, *, padded: bool
) -> StagingBuffer:
    """Groups: `rows`, an `attention` plan, and a `final` one if fewer tokens need logits.

    A row of padding is token 0 at position 0 of a sequence that lives in the spare page.
    """
    sequences, width = step.page_tables.shape
    extra = 0
    if padded:
        extra = padded_rows(sequences) - sequences
        width = max(planner.min_table_width, power_of_two(width))
    tables = np.zeros((sequences + extra, width), np.int32)
    tables[:sequences, : step.page_tables.shape[1]] = step.page_tables + SPARE_PAGES

    def pad(values: Ints, filler: int = 0) -> Ints:
        return np.concatenate([values, np.full(extra, filler, np.int32)]) if extra else values

    count, positions = pad(step.starts[1:] - step.starts[:-1], 1), pad(step.positions)
    first = count.cumsum(dtype=np.int32) - count
    owners = np.arange(len(count)).repeat(count)
    rows: Arrays = {
        "tokens": pad(step.tokens if step.carried is None else step.carried),
        "positions": positions,
        "slots": tables[owners, positions // page_size] * page_size + positions % page_size,
    }
    if step.adapters.any():
        rows["adapters"] = pad(step.adapters)[owners]
    if len(step.copy_to):
        rows["copy_from"] = step.copy_from + SPARE_PAGES * page_size
        rows["copy_to"] = step.copy_to + SPARE_PAGES * page_size
    attention = planner.plan(QueryRuns(first, count, positions[first], tables), padded=padded)
    final: Arrays = {}
    if len(step.outputs) < len(step.tokens):
        rows["outputs"] = last = step.outputs
        if len(last):
            queries = QueryRuns(last, np.ones_like(last), positions[last], tables[owners[last]])
            final = planner.plan(queries, padded=False)
    return StagingBuffer(rows=rows, attention=attention, final=final)
