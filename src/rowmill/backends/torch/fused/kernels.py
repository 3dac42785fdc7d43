"""The plain kernels, with Triton's in their place wherever those are faster."""

import torch
from torch import Tensor

from rowmill.backends.protocol import Shape
from rowmill.backends.torch.fused import attention as paged
from rowmill.backends.torch.fused import products, rowwise, sampling
from rowmill.backends.torch.fused.tiles import plan_tiles
from rowmill.backends.torch.layout import QueryRuns
from rowmill.backends.torch.parameters import DeviceMatrix, DeviceNorm, LoraWeights
from rowmill.backends.torch.plain import PlainKernels, QKTransform, SampledTokens
from rowmill.backends.torch.staging import Arrays, Tensors
from rowmill.backends.weights import Activation, Attention

# With more rows the product is bound by arithmetic, and widening the weights for cuBLAS pays.
_MOST_INT8_ROWS = 256
_TILES_PER_PROCESSOR = 2  # as many as its shared memory holds at once


class TritonKernels(PlainKernels):
    name = "Triton"
    min_table_width = 256  # a wide table costs these kernels nothing, and spares graphs

    def __init__(self, shape: Shape, page_size: int, processors: int) -> None:
        super().__init__(shape, page_size)
        group = shape.heads // shape.kv_heads
        self._tile_tokens = paged.tile_rows(group, shape.head_size) // group
        self._wanted_tiles = -(-_TILES_PER_PROCESSOR * processors // shape.kv_heads)

    def norm(self, x: Tensor, gain: DeviceNorm) -> Tensor:
        return rowwise.norm(x, gain)

    def activate(self, y: Tensor, activation: Activation) -> Tensor:
        return rowwise.activate(y, activation)

    def product(self, x: Tensor, matrix: DeviceMatrix, dtype: torch.dtype) -> Tensor:
        if matrix.scales is None or len(x) > _MOST_INT8_ROWS:
            return super().product(x, matrix, dtype)
        return products.int8_product(x, matrix, dtype)

    def adapt(self, x: Tensor, terms: LoraWeights, adapters: Tensor, y: Tensor) -> None:
        products.adapt(x, terms, adapters, y)

    def store(self, qkv: Tensor, transform: QKTransform, slots: Tensor, cache: Tensor) -> Tensor:
        if any(gain and gain.norm.centred for gain in (transform.q_gain, transform.k_gain)):
            return super().store(qkv, transform, slots, cache).contiguous()
        return rowwise.store(qkv, transform, slots, cache)

    def plan(self, queries: QueryRuns, *, padded: bool) -> Arrays:
        return plan_tiles(
            queries, self.page_size, self._tile_tokens, self._wanted_tiles, padded=padded
        )

    def attend(
        self, q: Tensor, attention: Attention, cache: Tensor, positions: Tensor, plan: Tensors
    ) -> Tensor:
        return paged.attend(q, attention, cache, positions, plan, self.page_size)

    def draw(self, logits: Tensor, scores: Tensor, draws: Tensors) -> SampledTokens:
        return sampling.draw(logits, scores, draws)
