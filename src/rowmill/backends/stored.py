"""Weights in a checkpoint's own quantised blocks, for a backend that keeps those."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.weights import Linear, Table


@dataclass(frozen=True)
class StoredRows:
    """A run of a matrix's rows. `WeightSource.rows` is `scale` times these, dequantised."""

    type: str  # ggml's name for it, such as Q4_K or F16
    rows: int
    scale: float
    read: Callable[[int, int], NDArray[np.uint8]]  # start, stop: [stop - start, bytes a row]


@runtime_checkable
class StoredSource(Protocol):
    def stored(self, weight: Linear | Table) -> tuple[StoredRows, ...] | None:
        """The runs that make up the stacked matrix, in order. It reads no weights.

        Each part is one run or more, and their types may differ. None if the matrix is not stored
        rows, reordered and scaled: its columns are permuted, or an adapter is merged into it.
        """


def stored_rows(source: object, weight: Linear | Table) -> tuple[StoredRows, ...] | None:
    """Also None for a source that has no such form."""
    return source.stored(weight) if isinstance(source, StoredSource) else None
