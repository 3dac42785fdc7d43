"""A network's weights on a device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rowmill.backends.protocol import Adapter, Network
from rowmill.backends.weights import Attention, Floats, Linear, Norm, Table, Vector, WeightSource

_BLOCK_VALUES = 2**24  # read at a time: 64 MiB of float32
_RANK_STEP = 16  # the least that a tensor core multiplies


@dataclass(frozen=True)
class DeviceNorm:
    norm: Norm
    gain: Tensor  # [size], float32
    bias: Tensor | None


@dataclass(frozen=True)
class LoraWeights:
    """Every adapter's terms for one matrix, padded with zeros. Entry 0 is adapter 1."""

    down: Tensor  # [adapters, rank, inputs]
    up: Tensor  # [outputs, adapters, rank]


@dataclass(frozen=True)
class DeviceMatrix:
    values: Tensor  # [outputs, inputs]
    scales: Tensor | None  # [outputs], if the values are int8
    bias: Tensor | None
    lora: LoraWeights | None

    def rows(self, chosen: Tensor) -> "DeviceMatrix":
        """Some of the outputs, in float32."""
        values = self.values[chosen].float()
        if self.scales is not None:
            values *= self.scales[chosen, None]
        terms = self.lora
        return DeviceMatrix(
            values,
            None,
            None if self.bias is None else self.bias[chosen].float(),
            terms and replace(terms, up=terms.up[chosen]),
        )


class DeviceWeights:
    def __init__(
        self,
        network: Network,
        source: WeightSource,
        adapters: Sequence[Adapter],
        place: torch.device,
        dtype: torch.dtype,
        *,
        int8: bool,
    ) -> None:
        self._place, self._dtype = place, dtype
        self.tables: dict[Table, Tensor] = {}
        self.vectors: dict[Vector, Tensor] = {}
        self.gains: dict[Norm, DeviceNorm] = {}
        self.matrices: dict[Linear, DeviceMatrix] = {}
        self._frequencies: Tensor | None = None
        for weight in network.weights:
            if isinstance(weight, Table):
                self.tables[weight], _ = self._read(source, weight, int8=False)
            elif isinstance(weight, Vector):
                self.vectors[weight] = self._put(source.gain(weight)).view(weight.shape)
            elif isinstance(weight, Norm):
                bias = self._put(source.bias(weight)) if weight.centred else None
                self.gains[weight] = DeviceNorm(weight, self._put(source.gain(weight)), bias)
            else:
                if weight.tied and source.shares(weight):  # one copy serves both
                    values, scales = self.tables[weight.tied], None
                else:
                    values, scales = self._read(source, weight, int8=int8)
                bias = self._put(source.bias(weight)).to(dtype) if weight.bias else None
                terms = self._lora(weight, adapters[1:])
                self.matrices[weight] = DeviceMatrix(values, scales, bias, terms)

    def frequencies(self, attention: Attention) -> Tensor | None:
        """RoPE's, which all layers share. The first step fetches them, before any capture."""
        if self._frequencies is None and attention.rope is not None:
            self._frequencies = self._put(attention.rope)
        return self._frequencies

    def _put(self, values: Floats) -> Tensor:
        return torch.asarray(values, dtype=torch.float32, device=self._place, copy=True)

    def _read(
        self, source: WeightSource, weight: Linear | Table, *, int8: bool
    ) -> tuple[Tensor, Tensor | None]:
        rows, width = (
            (weight.rows, weight.width)
            if isinstance(weight, Table)
            else (weight.outputs, weight.inputs)
        )
        dtype = self._dtype
        values = torch.empty(rows, width, dtype=torch.int8 if int8 else dtype, device=self._place)
        scales = torch.empty(rows, dtype=dtype, device=self._place) if int8 else None
        stride = max(1, _BLOCK_VALUES // width)
        for start in range(0, rows, stride):
            stop = min(start + stride, rows)
            block = self._put(source.rows(weight, start, stop))
            if scales is not None:
                # Divide by the scale as it is stored, so that its rounding adds no error.
                least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
                scales[start:stop] = (block.abs().amax(dim=1) / 127).clamp_(min=least)
                block = (block / scales[start:stop, None]).round_().clamp_(-127, 127)
            values[start:stop] = block
        return values, scales

    def _lora(self, weight: Linear, adapters: Sequence[Adapter]) -> LoraWeights | None:
        """The parts' terms lie side by side along the rank, so `up` is block-diagonal."""
        ranks = [sum(len(a[p.name].down) for p in weight.parts if p.name in a) for a in adapters]
        if not any(ranks):
            return None
        rank = -(-max(ranks) // _RANK_STEP) * _RANK_STEP
        dtype, place = self._dtype, self._place
        down = torch.zeros(len(adapters), rank, weight.inputs, dtype=dtype, device=place)
        up = torch.zeros(weight.outputs, len(adapters), rank, dtype=dtype, device=place)
        for index, adapter in enumerate(adapters):
            row = used = 0
            for part in weight.parts:
                if term := adapter.get(part.name):
                    span = slice(used, used + len(term.down))
                    down[index, span] = self._put(term.down)
                    up[row : row + part.outputs, index, span] = self._put(term.up)
                    used = span.stop
                row += part.outputs
        return LoraWeights(down, up)
