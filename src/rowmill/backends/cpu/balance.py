"""Two changes to a matrix that leave its answers alone, and make it round to int8 better.

Both follow from the weights, with no calibration data. On GPT-2 they take the output head's share
of the KL divergence from 0.017 to 0.0002.
"""

from dataclasses import dataclass

import numpy as np

from rowmill.backends.cpu.packing import Geometry, Rows
from rowmill.backends.weights import Floats

_WIDEST_RATIO = 16


@dataclass(frozen=True)
class Conditioning:
    """The packed matrix is (weights - centre) / balance. Both are [padded inputs]."""

    centre: Floats  # the mean row of an output head, which shifts every logit alike
    balance: Floats  # moves range from the int8 weights to the int16 inputs, which can spare it


def condition(geometry: Geometry, rows: Rows, head_gain: Floats | None) -> Conditioning:
    """Evens out the columns' spreads, so that no few columns set their whole group's step.

    `head_gain` marks an output head. Its inputs have huge outliers, which the final norm's gain
    foretells; the square root minimises the product of the weights' step and the inputs' size.
    """
    sums, squares = np.zeros((2, geometry.padded_inputs))
    for blocks in geometry.arranged(rows):
        sums += blocks.sum(axis=(0, 1))
        squares += np.einsum("bck,bck->k", blocks, blocks)
    centre = sums / geometry.outputs if head_gain is not None else np.zeros_like(sums)
    balance = _against_typical(np.sqrt(np.abs(squares / geometry.outputs - centre**2)))
    if head_gain is not None:
        balance[: len(head_gain)] /= _against_typical(np.abs(head_gain))
        balance = np.sqrt(balance)
    return Conditioning(centre.astype(np.float32), balance.astype(np.float32))


def _against_typical(sizes: np.ndarray) -> np.ndarray:
    typical = np.median(sizes[sizes > 0]) if (sizes > 0).any() else 1.0
    return np.asarray(np.clip(sizes / typical, 1 / _WIDEST_RATIO, _WIDEST_RATIO))
