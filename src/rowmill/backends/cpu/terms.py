"""An unmerged adapter's term for one matrix, as csrc/linear.h takes it."""

from dataclasses import dataclass

import numpy as np

from rowmill.backends.cpu.balance import signs
from rowmill.backends.cpu.contents import Packed
from rowmill.backends.cpu.formats import fastest_format
from rowmill.backends.cpu.packing import FLOAT32, ROTATION, W8A16, Matrix, pack_whole, round_up
from rowmill.backends.protocol import Adapter
from rowmill.backends.weights import Linear, LowRank


@dataclass(frozen=True)
class PackedTerm:
    down: Matrix
    up: Matrix


def packed_term(weight: Linear, base: Packed, adapter: Adapter) -> PackedTerm | None:
    term = LowRank.stacked(weight, adapter)
    if term is None:
        return None
    down, up = term.down, term.up
    assert isinstance(base, Matrix)
    if base.format != "w8a8" or base.remainders is not None:  # a head's logits need the 16 bits
        format = FLOAT32 if base.format == "float32" else W8A16
        return PackedTerm(pack_whole(down, format), pack_whole(up, format, paired=weight.gated))
    format, flips = fastest_format("int8"), signs(round_up(len(down), ROTATION))
    return PackedTerm(
        pack_whole(down, format, balance=base.balance),
        pack_whole(up, format, paired=weight.gated, balance=flips.astype(np.float32)),
    )
