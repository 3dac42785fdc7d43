"""One matrix's arrays in a file of packed weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.cpu.balance import Conditioning, condition
from rowmill.backends.cpu.packing import COLUMNS, W8A16, Geometry, Matrix, round_up
from rowmill.backends.cpu.panels import GROUP, Panels
from rowmill.backends.cpu.sensitivity import Rounding, keeps_bytes, suffers
from rowmill.backends.stored import stored_rows
from rowmill.backends.weights import Attention, Floats, Linear, Norm, Table, WeightSource

_MAGNIFICATION = 256  # of int4's weights, so that their float16 factors are not subnormal
_VERDICT_BYTES = 64
_SUFFERS, _BYTE_CACHE = 0, 1  # their places in a matrix's verdicts


@dataclass(frozen=True)
class MatrixSlot:
    """With 8-bit activations, a layer's matrix begins with the verdicts of sensitivity.py.

    One that suffers is kept as w8a16, which never needs more room.
    """

    weight: Linear | Table
    geometry: Geometry
    panels: Panels | None  # if it is kept in blocks
    norm: Norm | None = None  # of its input
    attention: Attention | None = None  # that reads its result, if that cache could have 8 bits
    is_head: bool = False

    def sizes(self) -> dict[str, int]:
        """In bytes, and in the file's order."""
        geometry, panels, sizes = self.geometry, self.panels, {}
        if isinstance(self.weight, Linear) and self.weight.bias:
            sizes["bias"] = 4 * COLUMNS * geometry.blocks
        if geometry.format.rotated and isinstance(self.weight, Linear) and not self.is_head:
            sizes["verdicts"] = _VERDICT_BYTES
        if panels or geometry.format.weight_bytes == 1:
            inputs = round_up(geometry.inputs, COLUMNS) if panels else geometry.padded_inputs
            sizes |= dict.fromkeys(["balance", *["centre"] * self.is_head], 4 * inputs)
        if geometry.format.rotated and self.is_head and not panels:
            sizes["remainders"] = geometry.remainder_bytes
        return sizes | {"blocks": panels.size if panels else geometry.blocks * geometry.block_bytes}

    def pack(self, source: WeightSource) -> Iterator[NDArray[Any]]:
        weight, geometry, sizes = self.weight, self.geometry, self.sizes()
        verdicts = np.zeros(sizes.get("verdicts", 0), np.uint8)
        if isinstance(weight, Linear) and weight.bias:
            yield geometry.arranged_bias(source.bias(weight))
        if isinstance(weight, Linear) and self.attention:
            verdicts[_BYTE_CACHE] = keeps_bytes(source, weight, self.norm, self.attention)
        if self.panels:
            yield verdicts
            yield from self._in_panels(self.panels, source)
        elif "balance" not in sizes:
            yield from geometry.pack(partial(source.rows, weight))
        else:
            found = self._conditioning(geometry, source)
            if isinstance(weight, Linear) and self.norm and len(verdicts):
                wider = replace(geometry, format=W8A16)
                other = self._conditioning(wider, source)
                narrow, wide = Rounding(geometry, found.balance), Rounding(wider, other.balance)
                if suffers(source, weight, self.norm, narrow, wide):
                    geometry, found, verdicts[_SUFFERS] = wider, other, True
            yield verdicts
            yield from self._conditioned(geometry, found, source)

    def _conditioning(self, geometry: Geometry, source: WeightSource) -> Conditioning:
        gain = source.gain(self.norm) if self.norm else None
        return condition(geometry, partial(source.rows, self.weight), gain, head=self.is_head)

    def _in_panels(self, panels: Panels, source: WeightSource) -> Iterator[NDArray[Any]]:
        """The balance, a head's centre, and the blocks. Kept blocks' balance is their scale."""
        geometry = Geometry(panels.outputs, panels.inputs, W8A16)
        stored = (stored_rows(source, self.weight) or ()) if panels.keeps else ()
        if stored:
            zeros = np.zeros(geometry.padded_inputs, np.float32)
            found = Conditioning(zeros, zeros + np.float32(stored[0].scale))
        else:
            found = self._conditioning(geometry, source)
            found = replace(found, balance=found.balance / np.float32(_MAGNIFICATION))
        yield found.balance
        if self.is_head:
            yield found.centre
        yield from panels.pack(partial(source.rows, self.weight), stored, found)

    def _conditioned(
        self, geometry: Geometry, found: Conditioning, source: WeightSource
    ) -> Iterator[NDArray[Any]]:
        sizes = self.sizes()
        centre, balance = found.centre[: geometry.inputs], found.balance[: geometry.inputs]

        def rows(start: int, stop: int) -> Floats:
            return (source.rows(self.weight, start, stop) - centre) / balance

        yield np.pad(found.balance, (0, sizes["balance"] // 4 - len(found.balance)))
        if self.is_head:
            yield found.centre
        if "remainders" in sizes:
            yield from geometry.remainders(rows)
        yield from geometry.pack(rows)
        yield np.zeros(sizes["blocks"] - geometry.blocks * geometry.block_bytes, np.uint8)

    def view(self, arrays: Mapping[str, Floats]) -> Matrix:
        raw = {name: values.view(np.uint8) for name, values in arrays.items()}
        verdicts = raw.get("verdicts", bytes(_VERDICT_BYTES))
        geometry = replace(self.geometry, format=W8A16) if verdicts[_SUFFERS] else self.geometry
        if self.panels:
            blocks, group, format = raw["blocks"][None], GROUP, "blocks"
        else:
            used = raw["blocks"][: geometry.blocks * geometry.block_bytes]
            blocks, group = used.reshape(geometry.blocks, -1), geometry.group
            format = geometry.format.name
        # The head's cap comes later, once its `centre` is added back.
        linear = self.weight if isinstance(self.weight, Linear) and not self.is_head else None
        return Matrix(
            blocks,
            geometry.inputs,
            group,
            format,
            activation=linear.activation if linear else "none",
            bias=arrays.get("bias"),
            balance=arrays.get("balance"),
            centre=arrays.get("centre"),
            limit=linear.limit if linear else 0.0,
            remainders=raw.get("remainders"),
            byte_cache=bool(verdicts[_BYTE_CACHE]),
            panels=self.panels.table if self.panels else None,
        )
