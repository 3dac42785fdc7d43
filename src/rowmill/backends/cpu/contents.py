"""What a file of packed weights holds, in order. It follows from the network alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.cpu.balance import condition
from rowmill.backends.cpu.formats import cache_format, formats_of
from rowmill.backends.cpu.packing import (
    COLUMNS,
    FLOAT32,
    W8A16,
    Bytes,
    Geometry,
    Matrix,
    padded,
    round_up,
)
from rowmill.backends.cpu.program import Dispatch, Embed, Multiply, Program
from rowmill.backends.cpu.sensitivity import keeps_bytes, suffers
from rowmill.backends.protocol import Network
from rowmill.backends.weights import Floats, Linear, Norm, Table, Vector, Weight, WeightSource


@dataclass(frozen=True)
class PackedNorm:
    gain: Floats
    bias: Floats | None
    eps: float


Packed = Matrix | PackedNorm | Floats

_VERDICT_BYTES = 64
_SUFFERS, _BYTE_CACHE = 0, 1  # their places in a matrix's verdicts


class Contents:
    """Every array is a multiple of 64 bytes long.

    A table of tokens is packed as an output head is, and with `tied` only the head is stored.
    A table of positions is small and sensitive, and stays in float32. So does a router, where a
    near tie decides a whole expert.

    A w8a8 matrix begins with the verdicts of sensitivity.py. One that suffers is kept as w8a16,
    which never needs more room.
    """

    def __init__(self, network: Network, precision: str, *, tied: bool) -> None:
        self.formats = formats_of(network, precision)
        self._head = network.head
        self._final_norm = network.final_norm
        self._alias = network.head.tied if tied and network.head else None
        self._weights = [weight for weight in network.weights if weight is not self._alias]
        program = Program(network)
        operations, self._projections = program.operations, program.projections()
        self._plain = {op.positions for op in operations if isinstance(op, Embed)}
        self._routers = {op.experts.router for op in operations if isinstance(op, Dispatch)}
        self._norms: dict[Weight, Norm | None] = {
            op.weight: op.norm for op in operations if isinstance(op, Multiply)
        }
        self.size = sum(sum(self._sizes(weight).values()) for weight in self._weights)

    def pack(self, source: WeightSource) -> Iterator[NDArray[Any]]:
        for weight in self._weights:
            if isinstance(weight, Vector):
                yield padded(source.gain(weight))
            elif isinstance(weight, Norm):
                yield padded(source.gain(weight))
                if weight.centred:
                    yield padded(source.bias(weight))
            elif isinstance(weight, Table) and weight in self._plain:
                yield padded(source.rows(weight, 0, weight.rows).ravel())
            else:
                yield from self._pack_matrix(weight, source)

    def _pack_matrix(self, weight: Linear | Table, source: WeightSource) -> Iterator[NDArray[Any]]:
        geometry, rows = self._geometry(weight), partial(source.rows, weight)
        if isinstance(weight, Linear) and weight.bias:
            yield geometry.arranged_bias(source.bias(weight))
        if geometry.format.weight_bytes > 1:
            yield from geometry.pack(rows)
            return
        is_head, sizes = weight is self._head, self._sizes(weight)
        norm = self._final_norm if is_head else self._norms.get(weight)
        gain = source.gain(norm) if norm else None
        found = condition(geometry, rows, gain, head=is_head)
        if "verdicts" in sizes:
            assert isinstance(weight, Linear)
            verdicts = np.zeros(_VERDICT_BYTES, np.uint8)
            if norm:
                wider = replace(geometry, format=W8A16)
                other = condition(wider, rows, gain, head=False)
                if suffers(source, weight, norm, (geometry, found.balance), (wider, other.balance)):
                    geometry, found, verdicts[_SUFFERS] = wider, other, True
            attention = self._projections.get(weight)
            if attention and cache_format(attention.head_size, self.formats.layers) == "int8":
                verdicts[_BYTE_CACHE] = keeps_bytes(source, weight, norm, attention)
            yield verdicts
        yield np.pad(found.balance, (0, sizes["balance"] // 4 - len(found.balance)))
        if is_head:
            yield found.centre
        centre, balance = found.centre[: geometry.inputs], found.balance[: geometry.inputs]

        def conditioned(start: int, stop: int) -> Floats:
            return (rows(start, stop) - centre) / balance

        if "remainders" in sizes:
            yield from geometry.remainders(conditioned)
        yield from geometry.pack(conditioned)
        if spare := sizes["blocks"] - geometry.blocks * geometry.block_bytes:
            yield np.zeros(spare, np.uint8)

    def views(self, data: Bytes) -> dict[Weight, Packed]:
        views: dict[Weight, Packed] = {}
        for weight in self._weights:
            arrays = {}
            for name, size in self._sizes(weight).items():
                arrays[name], data = data[:size].view(np.float32), data[size:]
            if isinstance(weight, Vector):
                views[weight] = arrays["values"][: weight.size].reshape(weight.shape)
            elif isinstance(weight, Norm):
                views[weight] = PackedNorm(arrays["gain"], arrays.get("bias"), weight.eps)
            elif isinstance(weight, Table) and weight in self._plain:
                values = arrays["values"][: weight.rows * weight.width]
                views[weight] = values.reshape(weight.rows, weight.width)
            else:
                views[weight] = self._matrix(weight, arrays)
        if self._alias and self._head:
            views[self._alias] = views[self._head]
        return views

    def _matrix(self, weight: Linear | Table, arrays: dict[str, Floats]) -> Matrix:
        geometry, raw = self._geometry(weight), {k: v.view(np.uint8) for k, v in arrays.items()}
        verdicts = raw.get("verdicts", bytes(_VERDICT_BYTES))
        if verdicts[_SUFFERS]:
            geometry = replace(geometry, format=W8A16)
        # The head's cap comes later, once its `centre` is added back.
        linear = weight if isinstance(weight, Linear) and weight is not self._head else None
        return Matrix(
            raw["blocks"][: geometry.blocks * geometry.block_bytes].reshape(geometry.blocks, -1),
            geometry.inputs,
            geometry.group,
            geometry.format.name,
            linear.activation if linear else "none",
            arrays.get("bias"),
            arrays.get("balance"),
            arrays.get("centre"),
            linear.limit if linear else 0.0,
            raw.get("remainders"),
            bool(verdicts[_BYTE_CACHE]),
        )

    def _sizes(self, weight: Weight) -> dict[str, int]:
        if isinstance(weight, Vector):
            return {"values": 4 * round_up(weight.size, COLUMNS)}
        if isinstance(weight, Norm):
            names = ("gain", "bias") if weight.centred else ("gain",)
            return dict.fromkeys(names, 4 * round_up(weight.size, COLUMNS))
        if isinstance(weight, Table) and weight in self._plain:
            return {"values": 4 * round_up(weight.rows * weight.width, COLUMNS)}
        geometry, sizes = self._geometry(weight), {}
        if isinstance(weight, Linear) and weight.bias:
            sizes["bias"] = 4 * COLUMNS * geometry.blocks
        if geometry.format.rotated and isinstance(weight, Linear) and weight is not self._head:
            sizes["verdicts"] = _VERDICT_BYTES
        if geometry.format.weight_bytes == 1:
            sizes["balance"] = 4 * geometry.padded_inputs
            if weight is self._head:
                sizes["centre"] = 4 * geometry.padded_inputs
        if geometry.format.rotated and weight is self._head:
            sizes["remainders"] = geometry.remainder_bytes
        return sizes | {"blocks": geometry.blocks * geometry.block_bytes}

    def _geometry(self, weight: Linear | Table) -> Geometry:
        if isinstance(weight, Table):
            return Geometry(weight.rows, weight.width, self.formats.head)
        format = self.formats.head if weight is self._head else self.formats.layers
        return Geometry(
            weight.outputs,
            weight.inputs,
            FLOAT32 if weight in self._routers else format,
            weight.gated,
        )
