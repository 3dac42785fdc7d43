"""A matrix in the layout that the kernels read, which csrc/matrix.h describes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.weights import Activation, Floats

Bytes = NDArray[np.uint8]
Rows = Callable[[int, int], Floats]  # of the stacked matrix, from a start to a stop

COLUMNS = 32
ROTATION = 64
_VALUES_AT_ONCE = 2**20
# A wide group's magnitudes sum to this before each gains up to a half from rounding. Inputs are
# under 2**15, so the group's products sum inside an int32.
_WIDE_TOTAL = 2**16 - 256


def round_up(count: int, to: int) -> int:
    return -(-count // to) * to


def padded(values: Floats) -> Floats:
    return np.pad(values, (0, -len(values) % COLUMNS))


@dataclass(frozen=True)
class Format:
    """How a matrix is stored and multiplied. A name gives the bits of weights and activations."""

    name: str
    weight_bytes: int
    run: int  # neighbouring inputs of one output, which one instruction takes together
    offset: int = 0  # added to each weight, where the instruction wants one side unsigned

    @property
    def rotated(self) -> bool:
        return self.name == "w8a8"


FLOAT32, W8A16, W16A16 = Format("float32", 4, 1), Format("w8a16", 1, 2), Format("w16a16", 2, 2)


@dataclass(frozen=True)
class Matrix:
    """What the extension is handed."""

    blocks: Bytes  # [blocks, bytes]
    inputs: int
    group: int
    format: str
    activation: Activation = "none"
    bias: Floats | None = None
    balance: Floats | None = None
    centre: Floats | None = None
    limit: float = 0.0
    remainders: Bytes | None = None  # two more bits of each weight, for a w8a8 head
    byte_cache: bool = False  # the attention that reads its result can keep 8 bits
    panels: NDArray[np.int64] | None = None  # in the blocks format, where `blocks` is one row


@dataclass(frozen=True)
class Geometry:
    outputs: int
    inputs: int
    format: Format
    paired: bool = False  # a block has 16 rows from each half of the matrix, for a gated one

    @property
    def _step(self) -> int:
        return ROTATION if self.format.rotated else 32

    @property
    def padded_inputs(self) -> int:
        return round_up(self.inputs, self._step)

    @property
    def group(self) -> int:
        """As even as they can be: 576 inputs are three groups of 192."""
        groups = -(-self.padded_inputs // (128 if self.format == FLOAT32 else 256))
        return round_up(-(-self.padded_inputs // groups), self._step)

    @property
    def blocks(self) -> int:
        return -(-self.outputs // COLUMNS)

    @property
    def block_bytes(self) -> int:
        scales = 0 if self.format == FLOAT32 else -(-self.padded_inputs // self.group)
        return COLUMNS * (self.padded_inputs * self.format.weight_bytes + 4 * scales)

    @property
    def remainder_bytes(self) -> int:
        return self.blocks * COLUMNS * self.padded_inputs // 4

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
        column = replace(self, inputs=1)
        blocks = column.arranged(lambda start, stop: bias[start:stop, None])
        return np.concatenate([block[:, :, 0].ravel() for block in blocks])

    def pack(self, rows: Rows) -> Iterator[Bytes]:
        """A few blocks at a time: [blocks, block_bytes]."""
        for weights in self.arranged(rows):
            if self.format == FLOAT32:
                yield _bytes_by_block(weights.swapaxes(1, 2))
                continue
            if self.format.rotated:
                weights = rotated(weights)
            pieces = []
            for start in range(0, self.padded_inputs, self.group):
                pieces += _quantised(weights[:, :, start : start + self.group], self.format)
            yield np.concatenate(pieces, axis=1)

    def remainders(self, rows: Rows) -> Iterator[Bytes]:
        """Of a w8a8 matrix, as `Matrix::remainders` in csrc/matrix.h."""
        for weights in map(rotated, self.arranged(rows)):
            for start in range(0, self.padded_inputs, self.group):
                group = weights[:, :, start : start + self.group]
                group[:] = _in_steps(group, self.format)[1]
            with np.errstate(invalid="ignore"):
                codes = np.minimum((weights - np.rint(weights) + 0.5) * 4, 3).astype(np.uint8)
            a, b, c, d = codes.reshape(-1, 4, ROTATION // 4).swapaxes(0, 1)
            yield np.asarray(a | b << 2 | c << 4 | d << 6, np.uint8)


@cache
def _inverse_rotation() -> NDArray[np.float64]:
    """Of the Hadamard matrix that csrc/kernels/rotation.h applies to the inputs."""
    matrix = np.ones((1, 1))
    while len(matrix) < ROTATION:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / ROTATION


def rotated(weights: Floats) -> Floats:
    """In float64, so that the result does not depend on the order in which a BLAS adds."""
    with np.errstate(invalid="ignore"):
        runs = weights.reshape(-1, ROTATION).astype(np.float64) @ _inverse_rotation()
    return runs.astype(np.float32).reshape(weights.shape)


def _in_steps(group: Floats, format: Format) -> tuple[Floats, Floats]:
    """Each output's scale, and the weights over it."""
    sizes, wide = np.abs(group), format == W16A16
    scales = sizes.max(axis=2, keepdims=True) / np.float32(32767 if wide else 127)
    if wide:
        totals = sizes.sum(axis=2, keepdims=True, dtype=np.float64).astype(np.float32)
        scales = np.maximum(scales, totals / np.float32(_WIDE_TOTAL))
    with np.errstate(invalid="ignore"):  # a weight that is not finite leaves its scale so
        return scales, group / np.maximum(scales, np.float32(1e-30))


def _quantised(group: Floats, format: Format) -> list[Bytes]:
    """The scales, then the weights as [runs of inputs, COLUMNS, run]."""
    scales, steps = _in_steps(group, format)
    with np.errstate(invalid="ignore"):
        steps = np.ascontiguousarray(np.rint(steps), f"i{format.weight_bytes}")
    runs = (steps.view(np.uint8) + np.uint8(format.offset)).view(
        f"i{format.weight_bytes * format.run}"
    )
    return [_bytes_by_block(scales), _bytes_by_block(runs.swapaxes(1, 2))]


def _bytes_by_block(values: NDArray[np.generic]) -> Bytes:
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def aligned_bytes(count: int) -> Bytes:
    """On a cache line, so that no vector's load straddles two."""
    spare = np.empty(count + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + count]


def pack_whole(
    weights: Floats, format: Format, *, paired: bool = False, balance: Floats | None = None
) -> Matrix:
    """For a small matrix that is not cached, such as an adapter's. w8a8 needs a `balance`."""
    geometry = Geometry(len(weights), weights.shape[1], format, paired)
    if balance is not None:
        weights = weights / balance[: geometry.inputs]
    blocks = aligned_bytes(geometry.blocks * geometry.block_bytes).reshape(geometry.blocks, -1)
    np.concatenate(list(geometry.pack(lambda start, stop: weights[start:stop])), out=blocks)
    return Matrix(blocks, geometry.inputs, geometry.group, format.name, balance=balance)
