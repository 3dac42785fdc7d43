"""Kernels that read each row once: the norms, the activations, and RoPE with the cache's write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowmill.backends.torch.layout import power_of_two
from rowmill.backends.torch.parameters import DeviceNorm
from rowmill.backends.torch.plain import QKTransform
from rowmill.backends.weights import CLAMPED_SWIGLU_ALPHA, GATED_ACTIVATIONS, Activation, Attention

_ACTIVATION_BLOCK = 1024  # 128 threads that each load 16 bytes
_ALPHA = tl.constexpr(CLAMPED_SWIGLU_ALPHA)


@triton.jit
def _norm(x, gain, bias, out, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    gains = tl.load(gain + columns, mask=inside, other=0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 0) / SIZE, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps) * gains
    if bias is not None:
        values += tl.load(bias + columns, mask=inside, other=0.0)
    tl.store(out + at, values.to(out.dtype.element_ty), mask=inside)


def norm(x: Tensor, gain: DeviceNorm) -> Tensor:
    out, size = torch.empty_like(x), gain.norm.size
    block = power_of_two(size)
    warps = min(16, max(1, block // 256))
    _norm[(len(x),)](x, gain.gain, gain.bias, out, gain.norm.eps, size, block, num_warps=warps)
    return out


@triton.jit
def _activate(
    y, out, limit,
    WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = y + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    if KIND == "swiglu":
        result = x * tl.sigmoid(x)
    elif KIND == "clamped_swiglu":
        x = tl.where(x > limit, limit, x)  # unlike a minimum, this keeps NaN
        result = x * tl.sigmoid(x * _ALPHA)
    elif KIND == "gelu":
        result = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif KIND == "sigmoid":
        result = tl.sigmoid(x)
    elif KIND == "soft_cap":  # tanh(z) is 2 sigmoid(2 z) - 1
        result = limit * (2 * tl.sigmoid(x * (2 / limit)) - 1)
    else:  # the GELU with tanh, where the constant is 2 sqrt(2 / pi)
        result = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if GATED:
        up = tl.load(source + WIDTH, mask=inside, other=0.0).to(tl.float32)
        if KIND == "clamped_swiglu":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        result *= up
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=inside)


def activate(y: Tensor, activation: Activation, limit: float = 0.0) -> Tensor:
    gated = activation in GATED_ACTIVATIONS
    width = y.shape[1] // (2 if gated else 1)
    out = y.new_empty(len(y), width)
    _activate[len(y), -(-width // _ACTIVATION_BLOCK)](
        y, out, float(limit), width, activation, gated, _ACTIVATION_BLOCK
    )
    return out


@triton.jit
def _move_heads(
    source, target, gain, eps, cos_sin, token, COUNT: tl.constexpr, STRIDE: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Copy one token's COUNT heads, with a norm given a gain, and RoPE given angles.

    A head is PAIRS low values, as many high ones, and the rest, which RoPE leaves alone.
    """
    others: tl.constexpr = SIZE - 2 * PAIRS
    heads, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    source, target = source + heads * STRIDE + columns, target + heads * SIZE + columns
    paired, unpaired = columns < PAIRS, columns < others
    low = tl.load(source, mask=(heads < COUNT) & paired, other=0.0).to(tl.float32)
    high = tl.load(source + PAIRS, mask=(heads < COUNT) & paired, other=0.0).to(tl.float32)
    squares = low * low + high * high
    if others > 0:
        rest = tl.load(source + 2 * PAIRS, mask=(heads < COUNT) & unpaired, other=0.0)
        rest = rest.to(tl.float32)
        squares += rest * rest
    if gain is not None:
        scale = tl.rsqrt(tl.sum(squares, 1) / SIZE + eps)[:, None]
        low = low * scale * tl.load(gain + columns, mask=paired, other=0.0)
        high = high * scale * tl.load(gain + PAIRS + columns, mask=paired, other=0.0)
        if others > 0:
            rest = rest * scale * tl.load(gain + 2 * PAIRS + columns, mask=unpaired, other=0.0)
    if cos_sin is not None:
        cos = tl.load(cos_sin + token * 2 * PAIRS + columns, mask=paired, other=0.0)
        sin = tl.load(cos_sin + token * 2 * PAIRS + PAIRS + columns, mask=paired, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target, low.to(target.dtype.element_ty), mask=(heads < COUNT) & paired)
    tl.store(target + PAIRS, high.to(target.dtype.element_ty), mask=(heads < COUNT) & paired)
    if others > 0:
        tl.store(
            target + 2 * PAIRS, rest.to(target.dtype.element_ty), mask=(heads < COUNT) & unpaired
        )


@triton.jit
def _store(
    qkv, queries, keys, values, slots, cos_sin, q_gain, k_gain, v_gain, q_eps, k_eps, v_eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, Q_STRIDE: tl.constexpr, SIZE: tl.constexpr,
    PAIRS: tl.constexpr, Q_ROWS: tl.constexpr, KV_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    q = qkv + token * (HEADS * Q_STRIDE + 2 * KV_HEADS * SIZE)
    _move_heads(
        q, queries + token * (HEADS * SIZE), q_gain, q_eps, cos_sin, token,
        HEADS, Q_STRIDE, SIZE, PAIRS, Q_ROWS, COLUMNS,
    )  # fmt: skip
    if KV_HEADS > 0:
        k = q + HEADS * Q_STRIDE
        cached = tl.load(slots + token).to(tl.int64) * (KV_HEADS * SIZE)
        _move_heads(
            k, keys + cached, k_gain, k_eps, cos_sin, token,
            KV_HEADS, SIZE, SIZE, PAIRS, KV_ROWS, COLUMNS,
        )  # fmt: skip
        _move_heads(
            k + KV_HEADS * SIZE, values + cached, v_gain, v_eps, None, token,
            KV_HEADS, SIZE, SIZE, PAIRS, KV_ROWS, COLUMNS,
        )  # fmt: skip


def can_store(attention: Attention) -> bool:
    """The kernel's norms are RMSNorm over one head."""
    norms = attention.q_norm, attention.k_norm, attention.v_norm
    return not any(norm.centred or norm.size != attention.head_size for norm in norms if norm)


def store(
    qkv: Tensor, attention: Attention, transform: QKTransform, slots: Tensor, cache: Tensor
) -> Tensor:
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    queries = qkv.new_empty(len(qkv), heads, size)
    gains = transform.q_gain, transform.k_gain, transform.v_gain
    pairs = (size if transform.cos_sin is None else transform.cos_sin.shape[1]) // 2
    _store[(len(qkv),)](
        qkv, queries, cache[0], cache[1], slots, transform.cos_sin,
        *(own and own.gain for own in gains), *(own.norm.eps if own else 0.0 for own in gains),
        heads, 0 if attention.borrowed else kv_heads, size * (1 + attention.gated), size, pairs,
        power_of_two(heads), power_of_two(kv_heads), power_of_two(max(pairs, size - 2 * pairs)),
    )  # fmt: skip
    return queries
