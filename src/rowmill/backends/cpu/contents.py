"""What a file of packed weights holds, in order. No weight is read to lay it out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.cpu.formats import cache_format, formats_of
from rowmill.backends.cpu.matrices import MatrixSlot
from rowmill.backends.cpu.narrowing import choose_panels
from rowmill.backends.cpu.packing import COLUMNS, FLOAT32, Bytes, Geometry, Matrix, padded, round_up
from rowmill.backends.cpu.program import Dispatch, Embed, Multiply, Program
from rowmill.backends.protocol import Network
from rowmill.backends.weights import Floats, Linear, Norm, Table, Vector, Weight, WeightSource


@dataclass(frozen=True)
class PackedNorm:
    gain: Floats
    bias: Floats | None
    eps: float


Packed = Matrix | PackedNorm | Floats


class Contents:
    """Every array is a multiple of 64 bytes long.

    A table of tokens is packed as an output head is, and with `tied` only the head is stored.
    A table of positions is small and sensitive, and stays in float32. So does a router, where a
    near tie decides a whole expert. `source` may be a StoredSource, whose blocks can be kept.
    """

    def __init__(
        self, network: Network, precision: str, *, tied: bool, source: object = None
    ) -> None:
        self.panels = choose_panels(network, precision, source)
        self.formats = formats_of(network, precision)
        self._head = network.head
        self._alias = network.head.tied if tied and network.head else None
        self._weights = [weight for weight in network.weights if weight is not self._alias]
        self._slots = dict(self._matrices(network))
        self.size = sum(sum(self._sizes(weight).values()) for weight in self._weights)

    @classmethod
    def of(cls, network: Network, precision: str, source: WeightSource) -> "Contents":
        tied = bool(network.head and source.shares(network.head))
        return cls(network, precision, tied=tied, source=source)

    def _matrices(self, network: Network) -> Iterator[tuple[Weight, MatrixSlot]]:
        program, formats = Program(network), self.formats
        plain = {op.positions for op in program.operations if isinstance(op, Embed)}
        routers = {op.experts.router for op in program.operations if isinstance(op, Dispatch)}
        norms = {op.weight: op.norm for op in program.operations if isinstance(op, Multiply)}
        cached = {
            weight: attention
            for weight, attention in program.projections().items()
            if cache_format(attention.head_size, formats.layers) == "int8"
        }
        for weight in self._weights:
            panels = self.panels.get(weight)
            if isinstance(weight, Table) and weight not in plain:
                geometry = Geometry(weight.rows, weight.width, formats.head)
                yield weight, MatrixSlot(weight, geometry, panels)
            elif isinstance(weight, Linear):
                head = weight is self._head
                format = FLOAT32 if weight in routers else formats.head if head else formats.layers
                geometry = Geometry(weight.outputs, weight.inputs, format, weight.gated)
                norm = network.final_norm if head else norms.get(weight)
                yield weight, MatrixSlot(weight, geometry, panels, norm, cached.get(weight), head)

    def pack(self, source: WeightSource) -> Iterator[NDArray[Any]]:
        for weight in self._weights:
            if slot := self._slots.get(weight):
                yield from slot.pack(source)
            elif isinstance(weight, Vector | Norm):
                yield padded(source.gain(weight))
                if isinstance(weight, Norm) and weight.centred:
                    yield padded(source.bias(weight))
            else:
                assert isinstance(weight, Table)
                yield padded(source.rows(weight, 0, weight.rows).ravel())

    def views(self, data: Bytes) -> dict[Weight, Packed]:
        views: dict[Weight, Packed] = {}
        for weight in self._weights:
            arrays = {}
            for name, size in self._sizes(weight).items():
                arrays[name], data = data[:size].view(np.float32), data[size:]
            if slot := self._slots.get(weight):
                views[weight] = slot.view(arrays)
            elif isinstance(weight, Vector):
                views[weight] = arrays["values"][: weight.size].reshape(weight.shape)
            elif isinstance(weight, Norm):
                views[weight] = PackedNorm(arrays["gain"], arrays.get("bias"), weight.eps)
            elif isinstance(weight, Table):
                values = arrays["values"][: weight.rows * weight.width]
                views[weight] = values.reshape(weight.rows, weight.width)
        if self._alias and self._head:
            views[self._alias] = views[self._head]
        return views

    def _sizes(self, weight: Weight) -> dict[str, int]:
        if isinstance(weight, Norm):
            names = ("gain", "bias") if weight.centred else ("gain",)
            return dict.fromkeys(names, 4 * round_up(weight.size, COLUMNS))
        if isinstance(weight, Vector):
            return {"values": 4 * round_up(weight.size, COLUMNS)}
        if isinstance(weight, Table) and weight not in self._slots:
            return {"values": 4 * round_up(weight.rows * weight.width, COLUMNS)}
        return self._slots[weight].sizes()
