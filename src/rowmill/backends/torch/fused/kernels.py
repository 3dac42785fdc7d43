"""The plain kernels, with Triton's in their place wherever those are faster."""

import torch
from torch import Tensor

from rowmill.backends.protocol import Shape
from rowmill.backends.torch.fused import attention as paged
from rowmill.backends.torch.fused import products, rowwise, sampling
from rowmill.backends.torch.fused.tiles import plan_tiles
from rowmill.backends.torch.layout import AttentionKind, QueryRuns
from rowmill.backends.torch.parameters import DeviceMatrix, DeviceNorm, LoraWeights, StackedMatrices
from rowmill.backends.torch.plain import PlainKernels, QKTransform, SampledTokens
from rowmill.backends.torch.staging import Arrays, Tensors
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Activation, Attention

# With more rows the product is bound by arithmetic, and widening the weights for cuBLAS pays.
_MOST_INT8_ROWS = 256
_TILES_PER_PROCESSOR = 2  # as many as its shared memory holds at once


class TritonKernels(PlainKernels):
    name = "Triton"
    captures_experts = True

    def __init__(self, shape: Shape, page_size: int, processors: int) -> None:
        super().__init__(shape, page_size)
        self._processors = processors

    def lacks(self, trace: Trace) -> list[str]:
        kinds = map(AttentionKind.of, trace.attentions)
        plain = {
            "attention for the widest heads": not all(map(paged.fits, kinds)),
            "QK norms": not all(map(rowwise.can_store, trace.attentions)),
            "gates": "gate" in trace.operations or any(a.gated for a in trace.attentions),
            "recurrent layers": trace.recurrences,
        }
        return [name for name, used in plain.items() if used]

    def norm(self, x: Tensor, gain: DeviceNorm) -> Tensor:
        return rowwise.norm(x, gain)

    def activate(self, y: Tensor, activation: Activation, limit: float = 0.0) -> Tensor:
        return rowwise.activate(y, activation, limit)

    def product(self, x: Tensor, matrix: DeviceMatrix, dtype: torch.dtype) -> Tensor:
        if matrix.scales is None or len(x) > _MOST_INT8_ROWS:
            return super().product(x, matrix, dtype)
        return products.int8_product(x, matrix, dtype)

    def grouped(
        self, x: Tensor, stack: StackedMatrices, bounds: Tensor, dtype: torch.dtype
    ) -> Tensor:
        return products.grouped(x, stack, bounds, dtype)

    def adapt(self, x: Tensor, terms: LoraWeights, adapters: Tensor, y: Tensor) -> None:
        products.adapt(x, terms, adapters, y)

    def store(
        self,
        qkv: Tensor,
        attention: Attention,
        transform: QKTransform,
        slots: Tensor,
        cache: Tensor,
    ) -> Tensor:
        if not rowwise.can_store(attention):
            return super().store(qkv, attention, transform, slots, cache).contiguous()
        return rowwise.store(qkv, attention, transform, slots, cache)

    def captures_prompts(self, kind: AttentionKind) -> bool:
        return paged.fits(kind)

    def min_table_width(self, kind: AttentionKind) -> int:
        """A wide table costs only its upload, and spares graphs."""
        return 64 if paged.fits(kind) else super().min_table_width(kind)

    def plan(self, queries: QueryRuns, kind: AttentionKind, *, padded: bool) -> Arrays:
        if not paged.fits(kind):
            return super().plan(queries, kind, padded=padded)
        group = kind.heads // kind.kv_heads
        tile_tokens = paged.tile_rows(group, kind.head_size) // group
        wanted = -(-_TILES_PER_PROCESSOR * self._processors // kind.kv_heads)
        return plan_tiles(queries, kind, self.page_size, tile_tokens, wanted, padded=padded)

    def attend(
        self,
        q: Tensor,
        attention: Attention,
        sinks: Tensor | None,
        cache: Tensor,
        positions: Tensor,
        plan: Tensors,
    ) -> Tensor:
        if not paged.fits(AttentionKind.of(attention)):
            return super().attend(q, attention, sinks, cache, positions, plan)
        return paged.attend(q, attention, sinks, cache, positions, plan, self.page_size)

    def draw(self, logits: Tensor, scores: Tensor, draws: Tensors) -> SampledTokens:
        return sampling.draw(logits, scores, draws)
