"""Records what a network does in a step, so that C++ can replay it with no Python in between."""

from dataclasses import dataclass

from rowmill.backends.protocol import Network
from rowmill.backends.weights import Attention, Experts, Linear, Norm, Recurrence, Table, Vector


@dataclass(frozen=True, eq=False)
class Tensor:
    width: int
    outputs_only: bool  # it has a row for each of the step's outputs, not for each token


@dataclass(frozen=True)
class Embed:
    tokens: Table
    positions: Table | None
    out: Tensor


@dataclass(frozen=True)
class Multiply:
    x: Tensor
    weight: Linear
    norm: Norm | None
    accumulate: bool
    out: Tensor


@dataclass(frozen=True)
class Attend:
    x: Tensor
    attention: Attention
    out: Tensor


@dataclass(frozen=True)
class Select:
    x: Tensor
    out: Tensor


@dataclass(frozen=True)
class Tap:
    x: Tensor
    layer: int

    @property
    def out(self) -> Tensor:
        return self.x


@dataclass(frozen=True)
class Normalise:
    x: Tensor
    norm: Norm
    accumulate: bool
    scale: Vector | None
    out: Tensor


@dataclass(frozen=True)
class Gate:
    """In place. `x` holds the gates."""

    x: Tensor
    first: int
    count: int
    out: Tensor


@dataclass(frozen=True)
class Dispatch:
    """`out` may be `x`."""

    x: Tensor
    experts: Experts
    norm: Norm
    accumulate: bool
    out: Tensor


@dataclass(frozen=True)
class Recur:
    x: Tensor
    recurrence: Recurrence
    out: Tensor


Operation = Embed | Multiply | Attend | Select | Tap | Normalise | Gate | Dispatch | Recur


class Program:
    def __init__(self, network: Network) -> None:
        self.operations: list[Operation] = []
        self.result = network.forward(self)

    def embed(self, tokens: Table, positions: Table | None = None) -> Tensor:
        return self._record(Embed(tokens, positions, Tensor(tokens.width, False)))

    def linear(
        self, x: Tensor, weight: Linear, *, norm: Norm | None = None, add: Tensor | None = None
    ) -> Tensor:
        out = add or Tensor(weight.width, x.outputs_only)
        return self._record(Multiply(x, weight, norm, add is not None, out))

    def attend(self, qkv: Tensor, attention: Attention, *, outputs_only: bool = False) -> Tensor:
        out = Tensor(attention.heads * attention.head_size, outputs_only)
        return self._record(Attend(qkv, attention, out))

    def outputs(self, x: Tensor) -> Tensor:
        return self._record(Select(x, Tensor(x.width, True)))

    def tap(self, x: Tensor, layer: int) -> bool:
        """Every layer is recorded. The replay stops at each step's own depth."""
        self._record(Tap(x, layer))
        return True

    def normalise(
        self, x: Tensor, norm: Norm, *, add: Tensor | None = None, scale: Vector | None = None
    ) -> Tensor:
        out = add or Tensor(x.width, x.outputs_only)
        return self._record(Normalise(x, norm, add is not None, scale, out))

    def gate(self, x: Tensor, gates: Tensor, first: int, count: int) -> Tensor:
        return self._record(Gate(gates, first, count, x))

    def route(
        self, x: Tensor, experts: Experts, *, norm: Norm, add: Tensor | None = None
    ) -> Tensor:
        out = add or Tensor(x.width, x.outputs_only)
        return self._record(Dispatch(x, experts, norm, add is not None, out))

    def recur(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        return self._record(Recur(x, recurrence, Tensor(recurrence.width, False)))

    def homes(self) -> dict[Tensor, Tensor]:
        """For each tensor, the first of those that take turns in its memory."""
        last_use = {self.result: len(self.operations)}
        for index, operation in reversed(list(enumerate(self.operations))):
            last_use.setdefault(operation.out, index)
            if not isinstance(operation, Embed):
                last_use.setdefault(operation.x, index)
        homes: dict[Tensor, Tensor] = {}
        busy_until: dict[Tensor, int] = {}
        for index, operation in enumerate(self.operations):
            if (out := operation.out) not in homes:
                free = (
                    home
                    for home, until in busy_until.items()
                    if until < index
                    and (home.width, home.outputs_only) == (out.width, out.outputs_only)
                )
                homes[out] = next(free, out)
                busy_until[homes[out]] = last_use[out]
        return homes

    def projections(self) -> dict[Linear, Attention]:
        """The matrices that make keys and values, each with the attention that caches them."""
        makers = {op.out: op.weight for op in self.operations if isinstance(op, Multiply)}
        return {
            makers[op.x]: op.attention
            for op in self.operations
            if isinstance(op, Attend) and op.x in makers and not op.attention.borrowed
        }

    def _record(self, operation: Operation) -> Tensor:
        self.operations.append(operation)
        return operation.out
