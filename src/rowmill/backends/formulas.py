"""The reference backend's arithmetic on one layer, in NumPy. `weights.py` defines each of them."""

import math
from collections.abc import Mapping

import numpy as np

from rowmill.backends.step import Ints
from rowmill.backends.weights import (
    CLAMPED_SWIGLU_ALPHA,
    DELTA_RULE_EPS,
    Attention,
    Convolution,
    DeltaRule,
    Floats,
    Linear,
    Mamba2,
    Recurrence,
    Weight,
)

Values = Mapping[Weight, Floats]

_erf = np.vectorize(math.erf, otypes=[np.float32])


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 * (1 + np.tanh(x / 2)))


def softmax(x: Floats) -> Floats:
    mass = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(mass / mass.sum(axis=-1, keepdims=True))


def unit_rms(x: Floats, eps: float) -> Floats:
    return np.asarray(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(eps)))


def activate(y: Floats, weight: Linear) -> Floats:
    limit, up = weight.limit, y[:, weight.width :]
    y = y[:, : weight.width]
    match weight.activation:
        case "gelu_tanh" | "geglu":
            y = y * 0.5 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y)))
        case "gelu":
            y = y * 0.5 * (1 + _erf(y * 0.5**0.5))
        case "sigmoid":
            y = sigmoid(y)
        case "soft_cap":
            y = limit * np.tanh(y / limit)
        case "swiglu":
            y = y * sigmoid(y)
        case "clamped_swiglu":
            y, up = np.minimum(y, limit), np.clip(up, -limit, limit) + 1
            y = y * sigmoid(CLAMPED_SWIGLU_ALPHA * y)
    return y * up if weight.gated else y


def rotate(x: Floats, angles: Floats, gain: float) -> Floats:
    """x is [tokens, heads, head_size], and `angles` [tokens, pairs]."""
    pairs = angles.shape[1]
    cos, sin = np.cos(angles)[:, None] * gain, np.sin(angles)[:, None] * gain
    first, second, rest = np.split(x, [pairs, 2 * pairs], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attend(
    attention: Attention, values: Values, q: Floats, positions: Ints, kv: Floats, seen: Ints
) -> Floats:
    """One sequence: q is [positions, heads, head_size], and kv [seen, 2, kv_heads, head_size]."""
    k, v = kv.transpose(1, 2, 0, 3)[:, :, None]
    if growth := attention.growth:
        factors = 1 + growth.rate * np.log1p(positions // growth.span)
        q = q * factors.astype(np.float32)[:, None, None]
    # [kv_heads, heads that share one, queries, head_size]
    q = q.transpose(1, 0, 2).reshape(len(k), -1, len(positions), attention.head_size)
    scores = q @ k.swapaxes(-1, -2) * np.float32(attention.scale)
    if attention.cap:
        scores = attention.cap * np.tanh(scores / attention.cap)
    if attention.causal:
        behind = positions[:, None] - seen
        visible = (behind >= 0) & (behind < (attention.window or np.inf))
        scores = np.where(visible, scores, np.float32(-np.inf))
    if attention.sinks:
        sinks = values[attention.sinks].reshape(len(k), -1, 1, 1).repeat(len(positions), axis=2)
        scores = np.concatenate([scores, sinks], axis=-1)
    mixed = softmax(scores)[..., : len(seen)] @ v
    return np.asarray(mixed.transpose(2, 0, 1, 3).reshape(len(positions), -1))


def recur(layer: Recurrence, values: Values, x: Floats, history: Floats, memory: Floats) -> Floats:
    """One sequence's chunk. Its state, `history` and `memory`, is advanced in place."""
    if isinstance(layer, Mamba2):
        return _mamba2(layer, values, x, history, memory)
    if isinstance(layer, DeltaRule):
        return _delta_rule(layer, values, x, history, memory)
    b, c, x = np.split(x, 3, axis=1)
    return c * _convolve(layer.convolution, values, b * x, history)


def _convolve(convolution: Convolution, values: Values, x: Floats, history: Floats) -> Floats:
    inputs = np.concatenate([history, x])
    history[:] = inputs[len(x) :]
    y = np.zeros_like(x) + (values[convolution.bias] if convolution.bias else 0)
    for tap, weights in enumerate(values[convolution.kernel].reshape(x.shape[1], -1).T):
        y += weights * inputs[tap : tap + len(x)]
    return y


def _mamba2(layer: Mamba2, values: Values, row: Floats, history: Floats, memory: Floats) -> Floats:
    inner = layer.heads * layer.head_size
    z, mixed, dt = np.split(row, [inner, -layer.heads], axis=1)
    mixed = _silu(_convolve(layer.convolution, values, mixed, history))
    x = _by_head(mixed[:, :inner], layer.head_size, layer.heads)
    b, c = (_by_head(u, layer.state_size, layer.heads) for u in np.split(mixed[:, inner:], 2, 1))
    steps, decay = _time_steps(layer, values, dt)
    y = values[layer.skip][:, None] * x
    for t in range(len(x)):
        memory *= decay[t]
        memory += b[t, :, :, None] * (steps[t, :, None] * x[t])[:, None]
        y[t] += (c[t, :, None] @ memory)[:, 0]
    by_group = (y.reshape(z.shape) * _silu(z)).reshape(len(x), layer.groups, -1)
    return unit_rms(by_group, layer.norm.eps).reshape(z.shape) * values[layer.norm]


def _delta_rule(
    layer: DeltaRule, values: Values, row: Floats, history: Floats, memory: Floats
) -> Floats:
    heads, keys = layer.heads, 2 * layer.key_heads * layer.key_size
    mixed, z, b, dt = np.split(row, [keys + heads * layer.head_size, -2 * heads, -heads], axis=1)
    mixed = _silu(_convolve(layer.convolution, values, mixed, history))
    q, k = (_by_head(u, layer.key_size, heads) for u in np.split(mixed[:, :keys], 2, axis=1))
    q, k = (u / np.sqrt((u * u).sum(axis=-1, keepdims=True) + DELTA_RULE_EPS) for u in (q, k))
    v, rates = _by_head(mixed[:, keys:], layer.head_size, heads), sigmoid(b)
    _, decay = _time_steps(layer, values, dt)
    y = np.empty_like(v)
    for t in range(len(v)):
        memory *= decay[t]
        change = rates[t, :, None] * (v[t] - (k[t, :, None] @ memory)[:, 0])
        memory += k[t, :, :, None] * change[:, None]
        y[t] = (q[t, :, None] @ memory)[:, 0] * layer.key_size**-0.5
    return (unit_rms(y, layer.norm.eps) * values[layer.norm]).reshape(z.shape) * _silu(z)


def _time_steps(layer: Mamba2 | DeltaRule, values: Values, dt: Floats) -> tuple[Floats, Floats]:
    """The steps, [tokens, heads], and what each keeps of the memory, [tokens, heads, 1, 1]."""
    steps = np.logaddexp(np.float32(0), dt + values[layer.dt_bias])
    return steps, np.exp(-np.exp(values[layer.a_log]) * steps)[:, :, None, None]


def _by_head(x: Floats, size: int, heads: int) -> Floats:
    """[tokens, heads, size]. If x has fewer heads, each serves a run of them."""
    return x.reshape(len(x), -1, size).repeat(heads * size // x.shape[1], axis=1)


def _silu(x: Floats) -> Floats:
    return x * sigmoid(x)
