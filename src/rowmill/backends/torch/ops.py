"""The operations that an architecture calls, for one step whose arrays are on the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rowmill.backends.torch.parameters import DeviceWeights
from rowmill.backends.torch.plain import PlainKernels, QKTransform
from rowmill.backends.torch.pooling import Pooler
from rowmill.backends.torch.staging import Tensors
from rowmill.backends.weights import Attention, Experts, Linear, Norm, Recurrence, Table, Vector


class TorchOps:
    """The host sees only shapes, so a captured graph fits any step of those shapes."""

    def __init__(
        self,
        kernels: PlainKernels,
        parameters: DeviceWeights,
        cache: Tensor,
        step: Mapping[str, Tensors],
        pooler: Pooler | None = None,
    ) -> None:
        self._pooler = pooler
        self._kernels = kernels
        self._parameters = parameters
        self._cache = cache
        self._step = step
        self._rows = step["rows"]
        self._cos_sin: Tensor | None = None

    def embed(self, tokens: Table, positions: Table | None = None) -> Tensor:
        tables = self._parameters.tables
        x = tables[tokens].index_select(0, self._rows["tokens"])
        if positions is not None:
            x += tables[positions].index_select(0, self._rows["positions"])
        return x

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
        if not len(x):
            return x.new_empty(0, weight.outputs // (2 if weight.activation == "swiglu" else 1))
        if norm is not None:
            x = self.norm(x, norm)
        bare = weight.activation == "none" and matrix.scales is None and matrix.bias is None
        if add is not None and bare:
            y, add = add.addmm_(x, matrix.values.T), None
        else:
            y = kernels.product(x, matrix, x.dtype)
        if matrix.lora and (adapters := self._rows.get("adapters")) is not None:
            own = adapters if len(adapters) == len(x) else self.outputs(adapters)
            kernels.adapt(x, matrix.lora, own, y)
        if weight.activation != "none":
            y = kernels.activate(y, weight.activation)
        return y if add is None else add.add_(y)

    # `check_features` refuses the networks that call the next four.

    def normalise(
        self, x: Tensor, norm: Norm, *, add: Tensor | None = None, scale: Vector | None = None
    ) -> Tensor:
        raise NotImplementedError

    def gate(self, x: Tensor, gates: Tensor, first: int, count: int) -> Tensor:
        raise NotImplementedError

    def route(
        self, x: Tensor, experts: Experts, *, norm: Norm, add: Tensor | None = None
    ) -> Tensor:
        raise NotImplementedError

    def recur(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        raise NotImplementedError

    def attend(self, qkv: Tensor, attention: Attention, *, outputs_only: bool = False) -> Tensor:
        rows, cache = self._rows, self._cache[attention.layer]
        q = self._kernels.store(qkv, self._qk_transform(attention), rows["slots"], cache)
        if "copy_to" in rows:
            cache[:, rows["copy_to"]] = cache[:, rows["copy_from"]]
        fewer = outputs_only and "outputs" in rows
        if fewer and not len(rows["outputs"]):
            return q.new_empty(0, attention.heads * attention.head_size)
        plan = self._step["final" if fewer else "attention"]
        out = self._kernels.attend(q, attention, cache, rows["positions"], plan)
        return self.outputs(out) if fewer else out

    def _qk_transform(self, attention: Attention) -> QKTransform:
        if self._cos_sin is None and (rope := self._parameters.frequencies(attention)) is not None:
            angles = self._rows["positions"][:, None] * rope
            self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        norms = attention.q_norm, attention.k_norm
        q_gain, k_gain = (self._parameters.gains[norm] if norm else None for norm in norms)
        return QKTransform(q_gain, k_gain, self._cos_sin)
