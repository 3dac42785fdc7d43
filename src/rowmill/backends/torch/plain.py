"""The kernels as plain PyTorch operations: they run on any device, with no host sync."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rowmill.backends.protocol import Shape
from rowmill.backends.torch.layout import QueryRuns, power_of_two
from rowmill.backends.torch.parameters import DeviceMatrix, DeviceNorm, LoraWeights
from rowmill.backends.torch.staging import Arrays, Tensors
from rowmill.backends.weights import Activation, Attention

SCRATCH_VALUES = 2**25  # in any one temporary of attention, or of a widened int8 matrix
_RUN_TOKENS = 256  # a longer run is cut up, so that few masked scores are computed
_DRAW_ROWS = 32  # sorted at a time


@dataclass(frozen=True)
class QKTransform:
    """The QK norm and the RoPE that each head gets before its key is cached."""

    q_gain: DeviceNorm | None
    k_gain: DeviceNorm | None
    cos_sin: Tensor | None  # [tokens, head_size] in float32: the cosines, then the sines


@dataclass(frozen=True)
class SampledTokens:
    tokens: Tensor  # [rows], int32
    logprobs: Tensor  # [rows]
    log_totals: Tensor  # [rows]: the logsumexp of each row's logits


class PlainKernels:
    name = "plain"
    min_table_width = 8

    def __init__(self, shape: Shape, page_size: int) -> None:
        self.shape = shape
        self.page_size = page_size

    def norm(self, x: Tensor, gain: DeviceNorm) -> Tensor:
        size, eps = (gain.norm.size,), gain.norm.eps
        if gain.norm.centred:
            return functional.layer_norm(x.float(), size, gain.gain, gain.bias, eps).to(x.dtype)
        return functional.rms_norm(x.float(), size, gain.gain, eps).to(x.dtype)

    def activate(self, y: Tensor, activation: Activation) -> Tensor:
        if activation == "swiglu":
            gate, up = y.chunk(2, dim=1)
            return functional.silu(gate).mul_(up)
        return functional.gelu(y, approximate="tanh")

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

    def adapt(self, x: Tensor, terms: LoraWeights, adapters: Tensor, y: Tensor) -> None:
        """Add to each row of y the term of its own adapter."""
        narrow = (x @ terms.down.flatten(0, 1).T).view(len(x), *terms.down.shape[:2])
        others = adapters[:, None] != torch.arange(1, len(terms.down) + 1, device=x.device)
        y += narrow.masked_fill_(others[:, :, None], 0).flatten(1) @ terms.up.flatten(1).T

    def store(self, qkv: Tensor, transform: QKTransform, slots: Tensor, cache: Tensor) -> Tensor:
        """Cache the keys and values. Returns the queries: [tokens, heads, head_size]."""
        shape = self.shape
        by_head = qkv.view(len(qkv), -1, shape.head_size)
        q, k, v = by_head.tensor_split([shape.heads, shape.heads + shape.kv_heads], dim=1)
        cache[0][slots] = self._norm_and_rope(k, transform.k_gain, transform.cos_sin)
        cache[1][slots] = v
        return self._norm_and_rope(q, transform.q_gain, transform.cos_sin)

    def plan(self, queries: QueryRuns, *, padded: bool) -> Arrays:
        """Runs of like size make a block: its tokens [runs, length] and its pages [runs, width]."""
        first, count, tables = queries.first, queries.count, queries.tables
        alike: defaultdict[tuple[int, int], list[_QueryBlock]] = defaultdict(list)
        for run, position in enumerate(queries.position.tolist()):
            total = int(count[run])
            most = SCRATCH_VALUES // (self.shape.heads * (position + total))
            stride = max(1, min(_RUN_TOKENS, most))
            for start in range(0, total, stride):
                length = min(stride, total - start)
                width = -(-(position + start + length) // self.page_size)
                piece = _QueryBlock(
                    run, first[run] + start, length, tables.shape[1] if padded else width
                )
                alike[power_of_two(length), power_of_two(piece.width)].append(piece)
        arrays: Arrays = {}
        for pieces in alike.values():
            length, width = max(p.length for p in pieces), max(p.width for p in pieces)
            # A short piece repeats its last token, which is then written twice with one value.
            firsts, lasts = np.array([(p.first, p.first + p.length - 1) for p in pieces]).T
            tokens = np.minimum(firsts[:, None] + np.arange(length), lasts[:, None])
            pages = tables[[p.run for p in pieces], :width]
            each = max(length * self.shape.heads, self.shape.kv_heads * self.shape.head_size)
            stride = max(1, SCRATCH_VALUES // (each * width * self.page_size))
            for start in range(0, len(pieces), stride):
                block = len(arrays) // 2
                arrays[f"tokens {block}"] = tokens[start : start + stride]
                arrays[f"pages {block}"] = pages[start : start + stride]
        return arrays

    def attend(
        self, q: Tensor, attention: Attention, cache: Tensor, positions: Tensor, plan: Tensors
    ) -> Tensor:
        """[tokens, heads * head_size], of which only the plan's tokens are written."""
        kv_heads, size = attention.kv_heads, attention.head_size
        out = q.new_empty(len(q), attention.heads * size)
        by_page = cache.view(2, -1, self.page_size, kv_heads, size)
        for block in range(len(plan) // 2):
            tokens, pages = plan[f"tokens {block}"], plan[f"pages {block}"]
            runs, length = tokens.shape
            # Each is [runs, kv_heads, keys, size].
            keys, values = by_page[:, pages].flatten(2, 3).transpose(2, 3).float()
            unseen = torch.arange(keys.shape[2], device=q.device) > positions[tokens][:, :, None]
            values.masked_fill_(unseen[:, None, -1, :, None], 0)
            queries = q[tokens].float().view(runs, length, kv_heads, -1, size).transpose(1, 2)
            scores = (queries * attention.scale).flatten(2, 3) @ keys.transpose(2, 3)
            scores.unflatten(2, (length, -1)).masked_fill_(unseen[:, None, :, None], -torch.inf)
            mixed = (scores.softmax(dim=-1) @ values).unflatten(2, (length, -1))
            out[tokens] = mixed.transpose(1, 2).flatten(2).to(q.dtype)
        return out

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
            x = PlainKernels.norm(self, x, gain)
        if cos_sin is None:
            return x
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


@dataclass(frozen=True, slots=True)
class _QueryBlock:
    run: int
    first: int
    length: int
    width: int  # pages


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
