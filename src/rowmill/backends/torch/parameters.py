"""A network's weights on a device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rowmill.backends.protocol import Adapter, Network
from rowmill.backends.trace import Trace
from rowmill.backends.weights import (
    Experts,
    Floats,
    Linear,
    LowRank,
    Norm,
    Table,
    Vector,
    WeightSource,
)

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


@dataclass(frozen=True)
class StackedMatrices:
    """A DeviceMatrix with a first axis for a layer's experts."""

    values: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def __getitem__(self, expert: int) -> DeviceMatrix:
        scales, bias = (None if t is None else t[expert] for t in (self.scales, self.bias))
        return DeviceMatrix(self.values[expert], scales, bias, None)


@dataclass(frozen=True)
class DeviceExperts:
    router: DeviceMatrix  # in float32, since rounding would change which experts are chosen
    up: StackedMatrices
    down: StackedMatrices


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
        trace = Trace.of(network)
        self._place, self.dtype = place, dtype
        # Of the residual stream. Gemma's norms after a block, and gpt-oss's experts, add values
        # to it that pass float16's 65,504.
        large = network.shape.causal and (trace.mixtures or "normalise" in trace.operations)
        self.stream_type = torch.float32 if large and dtype == torch.float16 else dtype
        self.tables: dict[Table, Tensor] = {}
        self.vectors: dict[Vector, Tensor] = {}
        self.gains: dict[Norm, DeviceNorm] = {}
        self.matrices: dict[Linear, DeviceMatrix] = {}
        self.experts = {own: self._experts(source, own, int8=int8) for own in trace.mixtures}
        ropes = {id(r): r for a in trace.attentions for r in (a.rope, a.long_rope) if r is not None}
        # RoPE's, by the id of the array that an Attention holds.
        self.frequencies = {key: self._put(rope) for key, rope in ropes.items()}
        routed = {w for own in trace.mixtures for w in own.weights if isinstance(w, Linear)}
        for weight in network.weights:
            if weight in routed:
                continue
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

    def _experts(self, source: WeightSource, experts: Experts, *, int8: bool) -> DeviceExperts:
        router = experts.router
        values = self._put(source.rows(router, 0, router.outputs))
        bias = self._put(source.bias(router)) if router.bias else None
        return DeviceExperts(
            DeviceMatrix(values, None, bias, None),
            self._stack(source, [expert.up for expert in experts.experts], int8=int8),
            self._stack(source, [expert.down for expert in experts.experts], int8=int8),
        )

    def _stack(self, source: WeightSource, alike: list[Linear], *, int8: bool) -> StackedMatrices:
        def empty(*size: int, dtype: torch.dtype = self.dtype) -> Tensor:
            return torch.empty(len(alike), alike[0].outputs, *size, dtype=dtype, device=self._place)

        values = empty(alike[0].inputs, dtype=torch.int8 if int8 else self.dtype)
        scales, bias = empty() if int8 else None, empty() if alike[0].bias else None
        for index, weight in enumerate(alike):
            values[index], own = self._read(source, weight, int8=int8)
            if scales is not None and own is not None:
                scales[index] = own
            if bias is not None:
                bias[index] = self._put(source.bias(weight))
        return StackedMatrices(values, scales, bias)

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
        dtype = self.dtype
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
        stacked = (LowRank.stacked(weight, adapter) for adapter in adapters)
        terms = {index: term for index, term in enumerate(stacked) if term}
        if not terms:
            return None
        rank = -(-max(len(term.down) for term in terms.values()) // _RANK_STEP) * _RANK_STEP
        dtype, place = self.dtype, self._place
        down = torch.zeros(len(adapters), rank, weight.inputs, dtype=dtype, device=place)
        up = torch.zeros(weight.outputs, len(adapters), rank, dtype=dtype, device=place)
        for index, term in terms.items():
            down[index, : len(term.down)] = self._put(term.down)
            up[:, index, : len(term.down)] = self._put(term.up)
        return LoraWeights(down, up)
