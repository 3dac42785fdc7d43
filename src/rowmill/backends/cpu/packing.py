"""A matrix in the layout that the kernels read, which csrc/kernels.h describes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.weights import Activation, Floats

Bytes = NDArray[np.uint8]
Rows = Callable[[int, int], Floats]  # of the stacked matrix, from a start to a stop

COLUMNS = 32
_GROUP = {"int8": 256, "wide": 256, "float32": 128}  # the most inputs: 128 words of the kernels
_VALUES_AT_ONCE = 2**20
# A wide group's magnitudes sum to this before each gains up to a half from rounding. Inputs are
# under 2**15, so the group's products sum inside an int32.
_WIDE_TOTAL = 2**16 - 256


def round_up(count: int, to: int) -> int:
    return -(-count // to) * to


def padded(values: Floats) -> Floats:
    return np.pad(values, (0, -len(values) % COLUMNS))


@dataclass(frozen=True)
class Matrix:
    """What the extension is handed."""

    blocks: Bytes  # [blocks, bytes]
    inputs: int
    group: int
    activation: Activation
    bias: Floats | None = None
    balance: Floats | None = None
    centre: Floats | None = None
    limit: float = 0.0
    wide: bool = False


@dataclass(frozen=True)
class Geometry:
    outputs: int
    inputs: int
    precision: str  # or "wide": the arithmetic of int8, on weights stored as int16
    paired: bool = False  # a block has 16 rows from each half of the matrix, for a gated one

    @property
    def padded_inputs(self) -> int:
        return round_up(self.inputs, 32)

    @property
    def group(self) -> int:
        """As even as they can be: 576 inputs are three groups of 192."""
        groups = -(-self.padded_inputs // _GROUP[self.precision])
        return round_up(-(-self.padded_inputs // groups), 32)

    @property
    def blocks(self) -> int:
        return -(-self.outputs // COLUMNS)

    @property
    def block_bytes(self) -> int:
        if self.precision == "float32":
            return COLUMNS * 4 * self.padded_inputs
        weights = self.padded_inputs * (2 if self.precision == "wide" else 1)
        return COLUMNS * (weights + 4 * -(-self.padded_inputs // self.group))

    def arranged(self, rows: Rows) -> Iterator[Floats]:
        """A few blocks at a time, padded with zeros: [blocks, COLUMNS, padded inputs]."""
        halves = 2 if self.paired else 1
        height, total = COLUMNS // halves, self.outputs // halves
        stride = height * max(1, _VALUES_AT_ONCE // (COLUMNS * self.padded_inputs))
        for start in range(0, total, stride):
            count = min(stride, total - start)
            parts = np.zeros((halves, round_up(count, height), self.padded_inputs), np.float32)
            for half, part in enumerate(parts):
                first = half * total + start
                part[:count, : self.inputs] = rows(first, first + count)
            by_block = parts.reshape(halves, -1, height, self.padded_inputs).swapaxes(0, 1)
            yield by_block.reshape(-1, COLUMNS, self.padded_inputs)

    def arranged_bias(self, bias: Floats) -> Floats:
        column = Geometry(self.outputs, 1, self.precision, self.paired)
        blocks = column.arranged(lambda start, stop: bias[start:stop, None])
        return np.concatenate([block[:, :, 0].ravel() for block in blocks])

    def pack(self, rows: Rows) -> Iterator[Bytes]:
        """A few blocks at a time: [blocks, block_bytes]."""
        for weights in self.arranged(rows):
            if self.precision == "float32":
                yield _bytes_by_block(weights.swapaxes(1, 2))
                continue
            pieces = []
            for start in range(0, self.padded_inputs, self.group):
                pieces += _quantised(
                    weights[:, :, start : start + self.group], self.precision == "wide"
                )
            yield np.concatenate(pieces, axis=1)


def _quantised(group: Floats, wide: bool) -> list[Bytes]:
    """The scales, then the weights as [pairs of inputs, COLUMNS, 2]."""
    sizes = np.abs(group)
    scales = sizes.max(axis=2, keepdims=True) / np.float32(32767 if wide else 127)
    if wide:
        totals = sizes.sum(axis=2, keepdims=True, dtype=np.float64).astype(np.float32)
        scales = np.maximum(scales, totals / np.float32(_WIDE_TOTAL))
    with np.errstate(invalid="ignore"):  # a weight that is not finite leaves its scale so
        steps = np.rint(group / np.maximum(scales, np.float32(1e-30)))
        steps = np.ascontiguousarray(steps, np.int16 if wide else np.int8)
    pairs = steps.view(np.int32 if wide else np.int16)
    return [_bytes_by_block(scales), _bytes_by_block(pairs.swapaxes(1, 2))]


def _bytes_by_block(values: NDArray[np.generic]) -> Bytes:
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def aligned_bytes(count: int) -> Bytes:
    """On a cache line, so that no vector's load straddles two."""
    spare = np.empty(count + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + count]


def pack_whole(weights: Floats, precision: str, *, paired: bool = False) -> Matrix:
    """For a small matrix that is not cached, such as an adapter's."""
    geometry = Geometry(len(weights), weights.shape[1], precision, paired)
    blocks = aligned_bytes(geometry.blocks * geometry.block_bytes).reshape(geometry.blocks, -1)
    np.concatenate(list(geometry.pack(lambda start, stop: weights[start:stop])), out=blocks)
    return Matrix(blocks, geometry.inputs, geometry.group, "none")
