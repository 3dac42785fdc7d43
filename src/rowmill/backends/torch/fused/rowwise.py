"""Kernels that read each row once: the norms, the activations, and RoPE with the cache's write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowmill.backends.torch.layout import power_of_two
from rowmill.backends.torch.parameters import DeviceNorm
from rowmill.backends.torch.plain import QKTransform
from rowmill.backends.weights import Activation

_ACTIVATION_BLOCK = 1024  # 128 threads that each load 16 bytes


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
def _activate(y, out, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if GATED:
        gate = tl.load(y + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(y + row * 2 * WIDTH + WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        result = gate * tl.sigmoid(gate) * up
    else:  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi)
        x = tl.load(y + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        result = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=inside)


def activate(y: Tensor, activation: Activation) -> Tensor:
    gated = activation == "swiglu"
    width = y.shape[1] // (2 if gated else 1)
    out = y.new_empty(len(y), width)
    _activate[len(y), -(-width // _ACTIVATION_BLOCK)](y, out, width, gated, _ACTIVATION_BLOCK)
    return out


@triton.jit
def _move_heads(
    source, target, gain, eps, cos_sin, token,
    COUNT: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Copy one token's COUNT heads, with a norm given a gain, and RoPE given angles."""
    half: tl.constexpr = (SIZE + 1) // 2  # only a head without RoPE can be odd
    heads, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at = heads * SIZE + columns
    in_low = (heads < COUNT) & (columns < half)
    in_high = (heads < COUNT) & (columns < SIZE - half)
    low = tl.load(source + at, mask=in_low, other=0.0).to(tl.float32)
    high = tl.load(source + half + at, mask=in_high, other=0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        low = low * scale * tl.load(gain + columns, mask=columns < half, other=0.0)
        high = high * scale * tl.load(gain + half + columns, mask=columns < SIZE - half, other=0.0)
    if cos_sin is not None:
        cos = tl.load(cos_sin + token * SIZE + columns, mask=columns < half, other=0.0)
        sin = tl.load(cos_sin + token * SIZE + half + columns, mask=columns < half, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + at, low.to(target.dtype.element_ty), mask=in_low)
    tl.store(target + half + at, high.to(target.dtype.element_ty), mask=in_high)


@triton.jit
def _store(
    qkv, queries, keys, values, slots, cos_sin, q_gain, k_gain, q_eps, k_eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    Q_ROWS: tl.constexpr, KV_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    q = qkv + token * ((HEADS + 2 * KV_HEADS) * SIZE)
    k = q + HEADS * SIZE
    v = k + KV_HEADS * SIZE
    cached = tl.load(slots + token).to(tl.int64) * (KV_HEADS * SIZE)
    target = queries + token * (HEADS * SIZE)
    _move_heads(q, target, q_gain, q_eps, cos_sin, token, HEADS, SIZE, Q_ROWS, COLUMNS)
    _move_heads(k, keys + cached, k_gain, k_eps, cos_sin, token, KV_HEADS, SIZE, KV_ROWS, COLUMNS)
    _move_heads(v, values + cached, None, 0.0, None, token, KV_HEADS, SIZE, KV_ROWS, COLUMNS)


def store(qkv: Tensor, transform: QKTransform, slots: Tensor, cache: Tensor) -> Tensor:
    kv_heads, size = cache.shape[2:]
    heads = qkv.shape[1] // size - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads, size)
    q, k = transform.q_gain, transform.k_gain
    _store[(len(qkv),)](
        qkv, queries, cache[0], cache[1], slots, transform.cos_sin,
        q and q.gain, k and k.gain, q.norm.eps if q else 0.0, k.norm.eps if k else 0.0,
        heads, kv_heads, size,
        power_of_two(heads), power_of_two(kv_heads), power_of_two((size + 1) // 2),
    )  # fmt: skip
    return queries
