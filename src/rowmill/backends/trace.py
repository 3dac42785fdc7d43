"""What a network does in a step, found by running it on no data."""

from rowmill.backends.protocol import Network
from rowmill.backends.weights import (
    Attention,
    Experts,
    Linear,
    Norm,
    Recurrence,
    Table,
    Vector,
    Weight,
)


class Trace:
    """Ops whose tensors are None. Every list is in the order of use."""

    def __init__(self) -> None:
        self.operations: set[str] = set()  # those of `normalise` and `gate` that were called
        self.attentions: list[Attention] = []
        self.mixtures: list[Experts] = []
        self.recurrences: list[Recurrence] = []
        self._weights: dict[Weight, None] = {}

    @classmethod
    def of(cls, network: Network) -> "Trace":
        trace = cls()
        network.forward(trace)
        return trace

    @property
    def weights(self) -> list[Weight]:
        return list(self._weights)

    def embed(self, tokens: Table, positions: Table | None = None) -> None:
        self._use(tokens, positions)

    def linear(
        self, x: None, weight: Linear, *, norm: Norm | None = None, add: None = None
    ) -> None:
        self._use(norm, weight)

    def attend(self, qkv: None, attention: Attention, *, outputs_only: bool = False) -> None:
        self.attentions.append(attention)
        self._use(*attention.weights)

    def outputs(self, x: None) -> None:
        pass

    def tap(self, x: None, layer: int) -> bool:
        return True

    def normalise(
        self, x: None, norm: Norm, *, add: None = None, scale: Vector | None = None
    ) -> None:
        self.operations.add("normalise")
        self._use(norm, scale)

    def gate(self, x: None, gates: None, first: int, count: int) -> None:
        self.operations.add("gate")

    def route(self, x: None, experts: Experts, *, norm: Norm, add: None = None) -> None:
        self.mixtures.append(experts)
        self._use(norm, *experts.weights)

    def recur(self, x: None, recurrence: Recurrence) -> None:
        self.recurrences.append(recurrence)
        self._use(*recurrence.weights)

    def _use(self, *weights: Weight | None) -> None:
        self._weights.update((weight, None) for weight in weights if weight)
