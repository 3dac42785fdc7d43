"""The two halves of a layer: one mixes the tokens of a sequence, and one works on each alone."""

from dataclasses import dataclass

from rowmill.backends.protocol import Ops, T
from rowmill.backends.weights import Attention, Experts, Linear, Norm, Recurrence


@dataclass(frozen=True)
class Mixer:
    """x + post_norm(out(operation(into(norm(x)))))."""

    norm: Norm | None
    into: Linear
    operation: Attention | Recurrence
    out: Linear
    post_norm: Norm | None = None

    @property
    def borrows(self) -> bool:
        """Whether it leaves nothing behind for later tokens."""
        return isinstance(self.operation, Attention) and self.operation.borrowed

    def forward(self, ops: Ops[T], x: T, outputs_only: bool = False) -> T:
        """With `outputs_only` the result has the outputs' rows, as x does if the mixer borrows."""
        projected = ops.linear(x, self.into, norm=self.norm)
        if isinstance(self.operation, Attention):
            mixed = ops.attend(projected, self.operation, outputs_only=outputs_only)
        else:
            mixed = ops.recur(projected, self.operation)
            mixed = ops.outputs(mixed) if outputs_only else mixed
        if outputs_only and not self.borrows:
            x = ops.outputs(x)
        return _join(ops, mixed, self.out, self.post_norm, x)


@dataclass(frozen=True)
class Mlp:
    """x + post_norm(down(up(norm(x))))."""

    norm: Norm | None
    up: Linear
    down: Linear
    post_norm: Norm | None = None

    def forward(self, ops: Ops[T], x: T) -> T:
        return _join(ops, ops.linear(x, self.up, norm=self.norm), self.down, self.post_norm, x)


@dataclass(frozen=True)
class Mixture:
    """x + experts(norm(x)), and a shared expert's result, which one gate a token may weigh."""

    norm: Norm
    experts: Experts
    shared: Mlp | None = None
    shared_gate: Linear | None = None

    def forward(self, ops: Ops[T], x: T) -> T:
        if self.shared is None:
            return ops.route(x, self.experts, norm=self.norm, add=x)
        inner = ops.linear(x, self.shared.up, norm=self.norm)  # before `route` overwrites x
        if self.shared_gate:
            inner = ops.gate(inner, ops.linear(x, self.shared_gate, norm=self.norm), 0, 1)
        x = ops.route(x, self.experts, norm=self.norm, add=x)
        return ops.linear(inner, self.shared.down, add=x)


def _join(ops: Ops[T], inner: T, out: Linear, post_norm: Norm | None, x: T) -> T:
    if post_norm is None:
        return ops.linear(inner, out, add=x)
    return ops.normalise(ops.linear(inner, out), post_norm, add=x)
