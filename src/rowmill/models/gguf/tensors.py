"""Reads a GGUF file's tensors a few rows at a time, in the form that the original had."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.stored import StoredRows
from rowmill.backends.weights import Floats
from rowmill.models.tensors import finite, read_into

Permutation = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive rows of one of the file's tensors."""

    path: Path
    name: str
    type: str
    offset: int  # of the first row in the file
    rows: int
    row_bytes: int
    order: Permutation | None = None  # for each of the original's rows, which of these it is

    def raw(self, start: int, stop: int) -> NDArray[np.uint8]:
        if self.order is None:
            return self._span(start, stop)
        chosen = self.order[start:stop]
        first = int(chosen.min())
        return self._span(first, int(chosen.max()) + 1)[chosen - first]

    def read(self, start: int, stop: int) -> Floats:
        return finite(dequantise(self.raw(start, stop), self.type), self.path, self.name)

    def _span(self, start: int, stop: int) -> NDArray[np.uint8]:
        data = np.empty((stop - start, self.row_bytes), np.uint8)
        read_into(data, self.path, self.offset + start * self.row_bytes, self.name)
        return data


@dataclass(frozen=True, eq=False)
class GgufTensor:
    """One of the original's tensors. A matrix is never transposed, whatever the original was."""

    shape: tuple[int, ...]
    runs: tuple[Run, ...]
    columns: Permutation | None = None  # like `Run.order`
    plus_one: bool = False  # the file holds 1 + w
    decay: bool = False  # the file holds -exp(w)

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        """A range of the first axis, as float32."""
        stop = self.shape[0] if stop is None else stop
        blocks = []
        for run in self.runs:
            if (low := max(start, 0)) < (high := min(stop, run.rows)):
                blocks.append(run.read(low, high))
            start, stop = start - run.rows, stop - run.rows
        values = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        if self.columns is not None:
            values = values.take(self.columns, axis=1)
        if self.plus_one:
            values = values - np.float32(1)
        if self.decay:
            values = np.log(np.maximum(-values, np.finfo(np.float32).tiny))
        return values.reshape(values.size // math.prod(self.shape[1:]), *self.shape[1:])

    def stored(self, scale: float) -> list[StoredRows] | None:
        if self.columns is not None:
            return None
        return [StoredRows(run.type, run.rows, scale, run.raw) for run in self.runs]


def dequantise(data: NDArray[np.uint8], kind: str) -> Floats:
    if kind == "F32":  # norms and biases, for which a start need not import the package
        return data.view("<f4")
    import gguf

    with np.errstate(invalid="ignore", over="ignore"):  # the caller refuses what is not finite
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
