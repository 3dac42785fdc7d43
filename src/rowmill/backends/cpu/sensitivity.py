"""Where 8 bits would be too few, judged from the weights alone.

Both rules take a norm's input to have the same spread in every place.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from rowmill.backends.cpu.packing import ROTATION, Geometry, Rows, rotated
from rowmill.backends.weights import Attention, Floats, Linear, Norm, WeightSource

_SAMPLED_ROWS, _SAMPLED_INPUTS = 64, 16
# A matrix suffers if w8a8 errs by this share of its outputs, and by this many times w8a16's error.
_TOLERATED_ERROR, _TOLERATED_RATIO = 0.02, 2
# A score's spread is |query| |key| scale / sqrt(head size). Rounding both to 8 bits moves a
# score by 1% of that.
_LARGEST_SCORE_SPREAD = 8
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Rounding:
    """One way to pack a matrix."""

    geometry: Geometry
    balance: Floats  # as in a Conditioning


def suffers(
    source: WeightSource, weight: Linear, norm: Norm, w8a8: Rounding, w8a16: Rounding
) -> bool:
    """Whether 8-bit activations err too much. It tries a few rows on made-up inputs."""
    gain, bias = _affine(source, norm)
    noise = np.frombuffer(hashlib.shake_128().digest(_SAMPLED_INPUTS * weight.inputs), np.int8)
    # 74 is the standard deviation of a uniform int8.
    inputs = (noise / 74).astype(np.float32).reshape(_SAMPLED_INPUTS, -1) * gain + bias
    picked = range(0, weight.outputs, max(1, weight.outputs // _SAMPLED_ROWS))
    rows = np.concatenate([source.rows(weight, row, row + 1) for row in picked])
    narrow, wide = _error(inputs, rows, w8a8), _error(inputs, rows, w8a16)
    return narrow > max(_TOLERATED_ERROR, _TOLERATED_RATIO * wide)


def _error(inputs: Floats, rows: Floats, rounding: Rounding) -> float:
    """Of the rounded product, as a share of the spread that the inputs cause in it."""
    geometry, balance = rounding.geometry, rounding.balance
    padding = (0, 0), (0, geometry.padded_inputs - geometry.inputs)
    left, right = np.pad(inputs, padding) * balance, np.pad(rows, padding) / balance
    exact = left.astype(np.float64) @ right.T
    if geometry.format.rotated:
        left, right = _rounded(rotated(left) * ROTATION, geometry.group), rotated(right)
    found = left.astype(np.float64) @ _rounded(right, geometry.group).T
    return float(np.sqrt(np.mean((found - exact) ** 2) / (exact.var(axis=0).mean() + 1e-30)))


def _rounded(rows: Floats, group: int) -> Floats:
    parts = np.split(rows, range(group, rows.shape[1], group), axis=1)
    steps = [np.abs(part).max(axis=1, keepdims=True) / 127 + 1e-30 for part in parts]
    return np.hstack([np.rint(part / step) * step for part, step in zip(parts, steps, strict=True)])


def keeps_bytes(
    source: WeightSource, weight: Linear, norm: Norm | None, attention: Attention
) -> bool:
    """Whether a layer's cache can have 8 bits. `weight` makes its queries and keys.

    Qwen2's first layers cannot: their biases make queries and keys hundreds long.
    """
    return _score_spread(source, weight, norm, attention) <= _LARGEST_SCORE_SPREAD


def _score_spread(
    source: WeightSource, weight: Linear, norm: Norm | None, attention: Attention
) -> float:
    size, stride = attention.head_size, attention.head_size * (1 + attention.gated)
    first_key = attention.heads * stride
    stop = first_key + attention.kv_heads * size
    squares = np.concatenate(list(_mean_squares(source, weight, norm, stop)))
    own = squares[:first_key].reshape(-1, stride)[:, :size], squares[first_key:].reshape(-1, size)
    queries, keys = (
        np.sqrt(_normed(source, head_norm, heads).sum(axis=1))
        for head_norm, heads in zip((attention.q_norm, attention.k_norm), own, strict=True)
    )
    lengths = queries.reshape(len(keys), -1) * keys[:, None]
    return float(lengths.max() * attention.scale * attention.rope_gain**2 / np.sqrt(size))


def _mean_squares(
    source: WeightSource, weight: Linear, norm: Norm | None, stop: int
) -> Iterator[Floats]:
    """Of the matrix's outputs before `stop`."""
    ones = np.ones(weight.inputs, np.float32)
    gain, shift = _affine(source, norm) if norm else (ones, 0 * ones)
    bias = source.bias(weight) if weight.bias else np.zeros(stop, np.float32)
    rows: Rows = partial(source.rows, weight)
    for start in range(0, stop, _ROWS_AT_ONCE):
        some = rows(start, min(stop, start + _ROWS_AT_ONCE))
        mean = (some * shift).sum(axis=1) + bias[start : start + len(some)]
        yield np.square(some * gain).sum(axis=1) + np.square(mean)


def _normed(source: WeightSource, norm: Norm | None, squares: Floats) -> Floats:
    """Mean squares, [heads, head size], after a norm over each head or over them all."""
    if norm is None:
        return squares
    runs = squares.reshape(-1, norm.size)
    runs = runs / (runs.mean(axis=1, keepdims=True) + norm.eps) * np.square(source.gain(norm))
    return np.asarray(runs, np.float32).reshape(squares.shape)


def _affine(source: WeightSource, norm: Norm) -> tuple[Floats, Floats]:
    gain = source.gain(norm)
    return gain, source.bias(norm) if norm.centred else 0 * gain
