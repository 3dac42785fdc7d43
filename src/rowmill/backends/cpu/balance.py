"""Two changes to a matrix that leave its answers alone, and make it round to int8 better.

Both follow from the weights, with no calibration data. On GPT-2 they take the output head's share
of the KL divergence from 0.017 to 0.0002.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from rowmill.backends.cpu.packing import Geometry, Rows
from rowmill.backends.weights import Floats

_WIDEST_RATIO = 16


@dataclass(frozen=True)
class Conditioning:
    """The packed matrix is (weights - centre) / balance. Both are [padded inputs]."""

    centre: Floats  # the mean row of an output head, which shifts every logit alike
    balance: Floats  # moves range from the int8 weights to the inputs


def condition(geometry: Geometry, rows: Rows, gain: Floats | None, *, head: bool) -> Conditioning:
    """Evens out the columns' spreads, so that no few columns set their whole group's step.

    `gain` is that of the norm before the matrix. An output head's inputs have huge outliers, which
    it foretells; the square root minimises the product of the weights' step and the inputs' size.
    The same holds where inputs have 8 bits too. There half the gain's effect measured best.
    """
    sums, squares = np.zeros((2, geometry.padded_inputs))
    for blocks in geometry.arranged(rows):
        sums += blocks.sum(axis=(0, 1))
        squares += np.einsum("bck,bck->k", blocks, blocks)
    centre = sums / geometry.outputs if head else np.zeros_like(sums)
    balance = _against_typical(np.sqrt(np.abs(squares / geometry.outputs - centre**2)))
    if head or geometry.format.rotated:
        if gain is not None:
            balance[: len(gain)] /= _against_typical(np.abs(gain)) ** (1 if head else 0.5)
        balance = np.sqrt(balance)
    # Without random signs, the rotation would gather a run's mean into a single input.
    if geometry.format.rotated:
        balance *= signs(len(balance))
    return Conditioning(centre.astype(np.float32), balance.astype(np.float32))


def signs(count: int) -> np.ndarray:
    """As good as random, and the same with every release of NumPy."""
    return np.where(np.frombuffer(hashlib.shake_128().digest(count), np.uint8) % 2, -1, 1)


def _against_typical(sizes: np.ndarray) -> np.ndarray:
    typical = np.median(sizes[sizes > 0]) if (sizes > 0).any() else 1.0
    return np.asarray(np.clip(sizes / typical, 1 / _WIDEST_RATIO, _WIDEST_RATIO))
