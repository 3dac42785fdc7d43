"""Recurrent layers in plain PyTorch and float32, with no host sync. `weights.py` defines them.

Sequences of like length run side by side, and a block of their tokens is a few matrix products.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rowmill.backends.torch.cache import StateStore
from rowmill.backends.torch.layout import SCAN_BLOCK
from rowmill.backends.torch.parameters import DeviceWeights
from rowmill.backends.torch.staging import Tensors
from rowmill.backends.weights import DELTA_RULE_EPS, Convolution, DeltaRule, Mamba2, Recurrence


def recur(
    x: Tensor, layer: Recurrence, parameters: DeviceWeights, states: StateStore, plan: Tensors
) -> Tensor:
    """`plan` is from `layout.plan_scans`."""
    out = x.new_empty(len(x) + 1, layer.width)  # the last row takes the padding
    histories, memories = states.histories[layer.layer], states.memories[layer.layer]
    for index in range(len(plan) // 3):
        sources, targets = plan[f"sources {index}"], plan[f"targets {index}"]
        before, after, lengths = plan[f"runs {index}"]
        scan = _Scan(parameters, lengths, sources != targets, histories[before], memories[before])
        rows = x[sources].float()
        if isinstance(layer, Mamba2):
            y = scan.mamba2(layer, rows)
        elif isinstance(layer, DeltaRule):
            y = scan.delta_rule(layer, rows)
        else:
            b, c, rows = rows.chunk(3, dim=2)
            y = c * scan.convolve(layer.convolution, b * rows)
        out[targets] = y.to(x.dtype)
        histories[after] = scan.history
        if scan.memory.numel():
            memories[after] = scan.memory
    return out[:-1]


@dataclass
class _Scan:
    """Some sequences' chunks, [runs, length, ...], and copies of their states to advance."""

    parameters: DeviceWeights
    lengths: Tensor  # [runs]
    padding: Tensor  # [runs, length]: true past a chunk's end
    history: Tensor  # [runs, taps - 1, channels]
    memory: Tensor  # [runs, heads, key size, value size]

    def convolve(self, convolution: Convolution, x: Tensor) -> Tensor:
        vectors, length = self.parameters.vectors, x.shape[1]
        inputs = torch.cat([self.history, x], dim=1)
        latest = self.lengths[:, None] + torch.arange(self.history.shape[1], device=x.device)
        self.history = inputs[torch.arange(len(x), device=x.device)[:, None], latest]
        y = vectors[convolution.bias].expand_as(x) if convolution.bias else torch.zeros_like(x)
        for tap, weights in enumerate(vectors[convolution.kernel][:, 0].unbind(1)):
            y = y.addcmul(inputs[:, tap : tap + length], weights)
        return y

    def mamba2(self, layer: Mamba2, rows: Tensor) -> Tensor:
        z, mixed, dt = rows.tensor_split([layer.width, -layer.heads], dim=2)
        mixed = functional.silu(self.convolve(layer.convolution, mixed))
        x = _by_head(mixed[..., : layer.width], layer.head_size, layer.heads)
        b, c = mixed[..., layer.width :].chunk(2, dim=2)
        b, c = (_by_head(u, layer.state_size, layer.heads) for u in (b, c))
        steps, log_decay = self._time_steps(layer, dt)
        y = self._advance(c, b, steps[..., None] * x, log_decay, None)
        y = (y + self.parameters.vectors[layer.skip][:, None] * x).flatten(2) * functional.silu(z)
        y = torch.unflatten(y, 2, (layer.groups, -1))
        y = functional.rms_norm(y, y.shape[-1:], eps=layer.norm.eps)
        return y.flatten(2) * self.parameters.gains[layer.norm].gain

    def delta_rule(self, layer: DeltaRule, rows: Tensor) -> Tensor:
        heads, keys = layer.heads, 2 * layer.key_heads * layer.key_size
        mixed, z, b, dt = rows.tensor_split([keys + layer.width, -2 * heads, -heads], dim=2)
        mixed = functional.silu(self.convolve(layer.convolution, mixed))
        q, k = (_by_head(u, layer.key_size, heads) for u in mixed[..., :keys].chunk(2, dim=2))
        q, k = (u * (u.square().sum(-1, keepdim=True) + DELTA_RULE_EPS).rsqrt() for u in (q, k))
        v = _by_head(mixed[..., keys:], layer.head_size, heads)
        _, log_decay = self._time_steps(layer, dt)
        y = self._advance(q * layer.key_size**-0.5, k, v, log_decay, b.sigmoid())
        gain = self.parameters.gains[layer.norm].gain
        y = functional.rms_norm(y, y.shape[-1:], gain, layer.norm.eps)
        return y.flatten(2) * functional.silu(z)

    def _time_steps(self, layer: Mamba2 | DeltaRule, dt: Tensor) -> tuple[Tensor, Tensor]:
        vectors = self.parameters.vectors
        steps = functional.softplus(dt + vectors[layer.dt_bias])
        return steps, -vectors[layer.a_log].exp() * steps

    def _advance(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rates: Tensor | None
    ) -> Tensor:
        """For each token: S *= exp(log_decay);  S += outer(k, u);  y = q @ S.

        u is v, or given `rates`, rate * (v - k @ S). Padding has no key and no decay, so it leaves
        S alone. q, k, v and the result are [runs, length, heads, size].
        """
        size = min(SCAN_BLOCK, q.shape[1])

        def blocks(x: Tensor) -> Tensor:  # [blocks, runs, heads, size, ...]
            return torch.unflatten(x, 1, (-1, size)).transpose(0, 1).transpose(2, 3)

        q, k, v = blocks(q), blocks(k.masked_fill(self.padding[..., None, None], 0)), blocks(v)
        summed = blocks(log_decay.masked_fill(self.padding[..., None], 0)).cumsum(-1)
        kept = summed.exp()[..., None]  # of the state before the block, at each token
        # [i, j] is how much of token j's term is left at token i. No exponent is above zero.
        fading = (summed[..., :, None] - summed[..., None, :]).clamp_(max=0).exp_().tril_()
        reads = None  # u is v - reads @ S, where S is the state before the block
        if rates is not None:
            rates = blocks(rates)[..., None]
            v, reads = rates * v, rates * kept * k
            if size > 1:  # each u also depends on the block's earlier ones
                earlier = (rates * fading * (k @ k.mT)).tril_(-1)
                both = torch.linalg.solve_triangular(
                    earlier, torch.cat([v, reads], -1), upper=False, unitriangular=True
                )
                v, reads = both.tensor_split([v.shape[-1]], dim=-1)
        within, q, k = fading * (q @ k.mT), kept * q, fading[..., -1, :, None] * k
        results = []
        for block in range(len(q)):
            u = v[block] if reads is None else v[block] - reads[block] @ self.memory
            results.append(q[block] @ self.memory + within[block] @ u)
            self.memory.mul_(kept[block, :, :, -1:]).add_(k[block].mT @ u)
        return torch.cat(results, dim=2).transpose(1, 2)


def _by_head(x: Tensor, size: int, heads: int) -> Tensor:
    """[runs, length, heads, size]. If x has fewer heads, each serves a run of them."""
    own = torch.unflatten(x, 2, (-1, 1, size))
    return own.expand(-1, -1, -1, heads // own.shape[2], -1).flatten(2, 3)
