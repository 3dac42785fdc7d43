"""The kernels as plain PyTorch operations: they run on any device. Only `grouped` waits for it."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rowmill.backends.protocol import Shape
from rowmill.backends.torch.layout import AttentionKind, QueryRuns
from rowmill.backends.torch.parameters import DeviceMatrix, DeviceNorm, LoraWeights, StackedMatrices
from rowmill.backends.torch.query_blocks import plan_blocks
from rowmill.backends.torch.staging import Arrays, Tensors
from rowmill.backends.trace import Trace
from rowmill.backends.weights import CLAMPED_SWIGLU_ALPHA, Activation, Attention

SCRATCH_VALUES = 2**25  # in any one temporary of attention, or of a widened int8 matrix
_DRAW_ROWS = 32  # sorted at a time


@dataclass(frozen=True)
class QKTransform:
    """The norms and the RoPE that each head gets before its key and value are cached."""

    q_gain: DeviceNorm | None
    k_gain: DeviceNorm | None
    v_gain: DeviceNorm | None
    cos_sin: Tensor | None  # [tokens, 2 * pairs] in float32: the cosines, then the sines


@dataclass(frozen=True)
class SampledTokens:
    tokens: Tensor  # [rows], int32
    logprobs: Tensor  # [rows]
    log_totals: Tensor  # [rows]: the logsumexp of each row's logits


class PlainKernels:
    name = "plain"
    captures_experts = False  # whether `grouped` can be part of a CUDA graph

    def __init__(self, shape: Shape, page_size: int) -> None:
        self.shape = shape
        self.page_size = page_size

    def lacks(self, trace: Trace) -> list[str]:
        """For a subclass with faster kernels: the parts of a network that it leaves to these."""
        return []

    def norm(self, x: Tensor, gain: DeviceNorm) -> Tensor:
        """Over the last axis."""
        size, eps = (gain.norm.size,), gain.norm.eps
        if gain.norm.centred:
            return functional.layer_norm(x.float(), size, gain.gain, gain.bias, eps).to(x.dtype)
        return functional.rms_norm(x.float(), size, gain.gain, eps).to(x.dtype)

    def activate(self, y: Tensor, activation: Activation, limit: float = 0.0) -> Tensor:
        match activation:
            case "none":
                return y
            case "gelu_tanh":
                return functional.gelu(y, approximate="tanh")
            case "gelu":
                return functional.gelu(y)
            case "sigmoid":
                return y.sigmoid()
            case "soft_cap":
                return (y / limit).tanh_().mul_(limit)
        gate, up = y.chunk(2, dim=1)
        match activation:
            case "swiglu":
                return functional.silu(gate).mul_(up)
            case "geglu":
                return functional.gelu(gate, approximate="tanh").mul_(up)
            case "clamped_swiglu":
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit).add_(1)
                return (CLAMPED_SWIGLU_ALPHA * gate).sigmoid_().mul_(gate).mul_(up)

    def product(self, x: Tensor, matrix: DeviceMatrix, dtype: torch.dtype) -> Tensor:
        """x @ matrix.T + bias, as `dtype`: that of x, or float32."""
        if matrix.scales is None:
            return _product(x, matrix.values, matrix.bias, dtype)
        y = x.new_empty(len(x), len(matrix.values), dtype=dtype)
        stride = max(1, SCRATCH_VALUES // x.shape[1])
        for start in range(0, len(matrix.values), stride):
            rows = slice(start, start + stride)
            widened = matrix.values[rows] * matrix.scales[rows, None]
            y[:, rows] = _product(x, widened, None, dtype)
        return y if matrix.bias is None else y.add_(matrix.bias)

    def grouped(
        self, x: Tensor, stack: StackedMatrices, bounds: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """`product`, where rows bounds[e] to bounds[e + 1] of x take expert e's matrix."""
        y = x.new_empty(len(x), stack.values.shape[1], dtype=dtype)
        for expert, (start, stop) in enumerate(pairwise(bounds.tolist())):
            if start < stop:
                y[start:stop] = self.product(x[start:stop], stack[expert], dtype)
        return y

    def adapt(self, x: Tensor, terms: LoraWeights, adapters: Tensor, y: Tensor) -> None:
        """Add to each row of y the term of its own adapter."""
        narrow = (x @ terms.down.flatten(0, 1).T).view(len(x), *terms.down.shape[:2])
        others = adapters[:, None] != torch.arange(1, len(terms.down) + 1, device=x.device)
        y += narrow.masked_fill_(others[:, :, None], 0).flatten(1) @ terms.up.flatten(1).T

    def store(
        self,
        qkv: Tensor,
        attention: Attention,
        transform: QKTransform,
        slots: Tensor,
        cache: Tensor,
    ) -> Tensor:
        """Cache the keys and values, if any. Returns the queries: [tokens, heads, head_size]."""
        heads, size = attention.heads, attention.head_size
        q, kv = qkv.tensor_split([heads * size * (1 + attention.gated)], dim=1)
        if not attention.borrowed:
            k, v = torch.unflatten(kv, 1, (-1, size)).chunk(2, dim=1)
            cache[0][slots] = self._norm_and_rope(k, transform.k_gain, transform.cos_sin)
            cache[1][slots] = self._norm_and_rope(v, transform.v_gain, None)
        q = torch.unflatten(q, 1, (heads, -1))[:, :, :size]
        return self._norm_and_rope(q, transform.q_gain, transform.cos_sin)

    def captures_prompts(self, kind: AttentionKind) -> bool:
        """Whether a step that does more than decode can be padded for a CUDA graph."""
        return False

    def min_table_width(self, kind: AttentionKind) -> int:
        return 8

    def plan(self, queries: QueryRuns, kind: AttentionKind, *, padded: bool) -> Arrays:
        least = self.min_table_width(kind)
        return plan_blocks(queries, kind, self.page_size, least, SCRATCH_VALUES, padded=padded)

    def attend(
        self,
        q: Tensor,
        attention: Attention,
        sinks: Tensor | None,
        cache: Tensor,
        positions: Tensor,
        plan: Tensors,
    ) -> Tensor:
        """[tokens, heads * head_size], of which only the plan's tokens are written.

        `plan` is from `plan_blocks`.
        """
        kv_heads, size = attention.kv_heads, attention.head_size
        if merges := "shared" in plan:  # a sink is a first part, whose values are zero
            out = q.new_zeros(len(q), attention.heads, size, dtype=torch.float32)
            totals = out.new_full(out.shape[:2], -torch.inf)
            totals = totals if sinks is None else totals.copy_(sinks)
        else:
            out = q.new_empty(len(q), attention.heads, size)
        by_page = cache.view(2, -1, self.page_size, kv_heads, size)
        for block in range(sum(name.startswith("tokens") for name in plan)):
            tokens, pages = plan[f"tokens {block}"], plan[f"pages {block}"]
            runs, length = tokens.shape
            # Each is [runs, kv_heads, keys, size].
            keys, values = by_page[:, pages].flatten(2, 3).transpose(2, 3).float()
            seen = torch.arange(keys.shape[2], device=q.device)
            last, skipped = plan.get(f"last {block}"), plan.get(f"skipped {block}")
            own = positions[tokens] if last is None else last[:, None]
            own = own if skipped is None else own - skipped[:, None]
            if attention.window:
                behind = own[:, :, None] - seen
                unseen = (behind < 0) | (behind >= attention.window)
                unread = unseen.all(dim=1)
            else:
                unseen = seen > own[:, :, None]
                unread = unseen[:, -1]
            values.masked_fill_(unread[:, None, :, None], 0)
            queries = q[tokens].float().view(runs, length, kv_heads, -1, size).transpose(1, 2)
            scores = (queries * attention.scale).flatten(2, 3) @ keys.transpose(2, 3)
            if q.dtype == torch.float16:
                show_overflow(scores)
            if attention.cap:
                scores.div_(attention.cap).tanh_().mul_(attention.cap)
            by_token = scores.unflatten(2, (length, -1))
            by_token.masked_fill_(unseen[:, None, :, None], -torch.inf)
            mixed = (scores.softmax(dim=-1) @ values).unflatten(2, (length, -1))
            mixed = mixed.transpose(1, 2).flatten(2, 3)  # [runs, length, heads, size]
            if merges or sinks is not None:
                total = by_token.logsumexp(-1).transpose(1, 2).flatten(2)
            if merges:
                before = totals[tokens]
                mixed = out[tokens].lerp_(mixed, (total - before).sigmoid()[..., None])
                totals[tokens] = before.logaddexp(total)
            elif sinks is not None:  # the keys' share of the softmax, beside the sink's
                mixed = mixed * (total - sinks).sigmoid()[..., None]
            out[tokens] = mixed.to(out.dtype)
        return out.flatten(1).to(q.dtype)

    def draw(self, logits: Tensor, scores: Tensor, draws: Tensors) -> SampledTokens:
        """`scores` are the edited logits. `draws` lacks the settings that no row uses."""
        best, tokens = scores.max(dim=1)
        if "temperature" in draws:
            for start in range(0, len(scores), _DRAW_ROWS):
                rows = slice(start, start + _DRAW_ROWS)
                own = {name: values[rows, None] for name, values in draws.items()}
                sampled = _sample(scores[rows] - best[rows, None], own)
                tokens[rows] = sampled.where(draws["temperature"][rows] > 0, tokens[rows])
        log_totals = logits.logsumexp(dim=1)
        logprobs = logits.gather(1, tokens[:, None])[:, 0] - log_totals
        logprobs.masked_fill_(best == -torch.inf, -torch.inf)
        logprobs.masked_fill_(~logits.isfinite().all(dim=1), torch.nan)
        return SampledTokens(
            tokens.masked_fill_(~logprobs.isfinite(), 0).int(), logprobs, log_totals
        )

    def _norm_and_rope(self, x: Tensor, gain: DeviceNorm | None, cos_sin: Tensor | None) -> Tensor:
        if gain is not None:
            runs = x if gain.norm.size == x.shape[2] else x.flatten(1)
            x = PlainKernels.norm(self, runs, gain).view(x.shape)
        if cos_sin is None:
            return x
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=-1)
        turned = [low * cos - high * sin, high * cos + low * sin]
        return torch.cat([*turned, rest.float()] if rest.numel() else turned, dim=-1).to(x.dtype)


def show_overflow(x: Tensor) -> Tensor:
    """Turns infinities into NaN, in place. A softmax or a cap would make them wrong numbers."""
    return x.nan_to_num_(torch.nan, torch.nan, torch.nan)


def _product(x: Tensor, values: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype == x.dtype or not x.is_cuda:
        return functional.linear(x, values, bias).to(dtype)
    y = torch.mm(x, values.T, out_dtype=dtype)  # only CUDA has this
    return y if bias is None else y.add_(bias)


def _sample(below_best: Tensor, draws: Tensors) -> Tensor:
    mass = (below_best / draws["temperature"]).exp_()
    if "top_k" in draws:
        mass.masked_fill_(mass < draws["min_p"], 0)
        ranked = mass.sort(dim=1, descending=True).values
        floor = ranked.gather(1, draws["top_k"].long() - 1)
        running = ranked.masked_fill(ranked < floor, 0).cumsum(dim=1)
        reached = _first(running >= draws["top_p"] * running[:, -1:])
        floor = floor.where(draws["top_p"] >= 1, floor.maximum(ranked.gather(1, reached[:, None])))
        mass.masked_fill_(mass < floor, 0)
    # A parallel cumsum need not be monotonic, so tokens without mass are kept from being chosen.
    running = mass.cumsum(dim=1).masked_fill_(mass == 0, 0)
    total = running.amax(dim=1, keepdim=True)
    return _first((running > draws["uniform"] * total) | (running == total))


def _first(flags: Tensor) -> Tensor:
    return flags.view(torch.uint8).argmax(dim=1)
