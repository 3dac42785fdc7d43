"""The operations that an architecture calls, for one step whose arrays are on the device."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from rowmill.backends.torch.cache import KVCache, StateStore
from rowmill.backends.torch.layout import AttentionKind
from rowmill.backends.torch.parameters import DeviceWeights
from rowmill.backends.torch.plain import PlainKernels, QKTransform
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.torch.recurrent import recur
from rowmill.backends.torch.staging import Tensors
from rowmill.backends.weights import Attention, Experts, Linear, Norm, Recurrence, Table, Vector


class TorchOps:
    """The host sees only shapes, so a captured graph fits any step of those shapes."""

    def __init__(
        self,
        kernels: PlainKernels,
        parameters: DeviceWeights,
        cache: KVCache,
        states: StateStore,
        step: Mapping[str, Tensors],
        pooler: Pooler | None = None,
    ) -> None:
        self._pooler = pooler
        self._kernels = kernels
        self._parameters = parameters
        self._cache = cache
        self._states = states
        self._step = step
        self._rows = step["rows"]
        self._rotations: dict[Hashable, Tensor] = {}

    def embed(self, tokens: Table, positions: Table | None = None) -> Tensor:
        tables = self._parameters.tables
        x = tables[tokens].index_select(0, self._rows["tokens"])
        if positions is not None:
            x += tables[positions].index_select(0, self._rows["positions"])
        return x.to(self._parameters.stream_type)

    def outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._rows["outputs"]) if "outputs" in self._rows else x

    def tap(self, x: Tensor, layer: int) -> bool:
        return self._pooler is None or self._pooler.tap(x, layer)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._kernels.norm(x, self._parameters.gains[norm]) if len(x) else x

    def linear(
        self, x: Tensor, weight: Linear, *, norm: Norm | None = None, add: Tensor | None = None
    ) -> Tensor:
        kernels, matrix = self._kernels, self._parameters.matrices[weight]
        dtype, stream_type = self._parameters.dtype, self._parameters.stream_type
        if not len(x):
            return x.new_empty(0, weight.width)
        x = (x if norm is None else self.norm(x, norm)).to(dtype)
        bare = weight.activation == "none" and matrix.scales is None and matrix.bias is None
        if add is not None and bare and add.dtype == dtype:
            y, add = add.addmm_(x, matrix.values.T), None
        else:
            ends_block = norm is None and weight.activation == "none"
            y = kernels.product(x, matrix, stream_type if ends_block else dtype)
        if matrix.lora and (adapters := self._rows.get("adapters")) is not None:
            own = adapters if len(adapters) == len(x) else self.outputs(adapters)
            kernels.adapt(x, matrix.lora, own, y)
        if weight.activation != "none":
            y = kernels.activate(y, weight.activation, weight.limit)
        return y if add is None else add.add_(y)

    def normalise(
        self, x: Tensor, norm: Norm, *, add: Tensor | None = None, scale: Vector | None = None
    ) -> Tensor:
        y = self.norm(x.reshape(-1, norm.size), norm).view(x.shape)
        y = y if add is None else add.add_(y)
        return y.mul_(self._parameters.vectors[scale]) if scale else y

    def gate(self, x: Tensor, gates: Tensor, first: int, count: int) -> Tensor:
        return x.mul_(gates[:, first : first + count])

    def route(
        self, x: Tensor, experts: Experts, *, norm: Norm, add: Tensor | None = None
    ) -> Tensor:
        if not len(x):
            return x
        kernels, parameters = self._kernels, self._parameters
        stacks, up = parameters.experts[experts], experts.experts[0].up
        chosen, shares = self._choose(self.norm(x.float(), experts.router_norm or norm), experts)
        # A row appears once for each of its experts, and an expert's rows lie together.
        owners, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(owners, torch.arange(len(experts.experts) + 1, device=x.device))
        rows = self.norm(x, norm).to(parameters.dtype).index_select(0, order // experts.active)
        inner = kernels.grouped(rows, stacks.up, bounds, rows.dtype)
        inner = kernels.activate(inner, up.activation, up.limit)
        results = kernels.grouped(inner, stacks.down, bounds, x.dtype)
        by_row = torch.empty_like(results).index_copy_(0, order, results).view(*chosen.shape, -1)
        y = (shares[:, None].to(x.dtype) @ by_row)[:, 0]
        return y if add is None else add.add_(y)

    def recur(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        return recur(x, recurrence, self._parameters, self._states, self._step["scans"])

    def attend(self, qkv: Tensor, attention: Attention, *, outputs_only: bool = False) -> Tensor:
        rows, kind = self._rows, AttentionKind.of(attention)
        heads, size = attention.heads, attention.head_size
        if not len(qkv):
            return qkv.new_empty(0, heads * size)
        cache, positions = self._cache.layers[attention.layer], rows["positions"]
        q = self._store(qkv.to(cache.dtype), attention, self._step[kind.paging], cache)
        fewer = outputs_only and "outputs" in rows
        if fewer and not len(rows["outputs"]):
            return q.new_empty(0, heads * size)
        if len(q) < len(positions):  # a plan counts the step's tokens, and reads only its own
            q, own = q.new_empty(len(positions), heads, size), q
            q[rows["outputs"]] = own
        sinks = self._parameters.vectors[attention.sinks] if attention.sinks else None
        # A padded step has no plan for its outputs alone, and attends for all its tokens.
        plan = self._step.get(kind.plan(final=fewer)) or self._step[kind.plan(final=False)]
        out = self._kernels.attend(q, attention, sinks, cache, positions, plan)
        out = self.outputs(out) if fewer else out
        if attention.gated:
            gates = qkv[:, : 2 * heads * size].view(-1, heads, 2, size)[:, :, 1]
            out *= (gates if len(gates) == len(out) else self.outputs(gates)).sigmoid().flatten(1)
        return out

    def _choose(self, x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        """Each row's experts and their shares: [rows, active]."""
        logits = self._kernels.product(x, self._parameters.experts[experts].router, torch.float32)
        best, chosen = (t[:, : experts.active] for t in logits.sort(descending=True, stable=True))
        shares = best.softmax(1) if experts.renormalised else logits.softmax(1).gather(1, chosen)
        if experts.scales:
            shares *= self._parameters.vectors[experts.scales][chosen]
        return chosen, shares

    def _store(self, qkv: Tensor, attention: Attention, paging: Tensors, cache: Tensor) -> Tensor:
        """Returns the queries, ready to be scored. A borrowing layer may have only the outputs'."""

        def own(by_token: Tensor) -> Tensor:
            return by_token if len(by_token) == len(qkv) else self.outputs(by_token)

        norms = attention.q_norm, attention.k_norm, attention.v_norm
        q_gain, k_gain, v_gain = (self._parameters.gains[norm] if norm else None for norm in norms)
        cos_sin = None if attention.rope is None else own(self._cos_sin(attention))
        transform = QKTransform(q_gain, k_gain, v_gain, cos_sin)
        q = self._kernels.store(qkv, attention, transform, paging["slots"], cache)
        if "copy_to" in paging and not attention.borrowed:
            cache[:, paging["copy_to"]] = cache[:, paging["copy_from"]]
        if growth := attention.growth:
            spans = own(self._rows["positions"]) // growth.span
            q *= (1 + growth.rate * spans.float().log1p())[:, None, None]
        return q

    def _cos_sin(self, attention: Attention) -> Tensor:
        key = id(attention.rope), id(attention.long_rope), attention.rope_gain
        if key not in self._rotations:
            frequencies = self._parameters.frequencies
            rope = frequencies[id(attention.rope)]
            if attention.long_rope is not None and "long" in self._rows:
                long = self._rows["long"][:, None] != 0
                rope = torch.where(long, frequencies[id(attention.long_rope)], rope)
            angles = self._rows["positions"][:, None] * rope
            table = torch.cat([angles.cos(), angles.sin()], dim=1)
            self._rotations[key] = (
                table if attention.rope_gain == 1 else table * attention.rope_gain
            )
        return self._rotations[key]
