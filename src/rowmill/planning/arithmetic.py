"""What a network multiplies for every token, and what only for those that need logits."""

import math
from collections import Counter
from dataclasses import dataclass, field

from rowmill.backends.protocol import Network
from rowmill.backends.weights import (
    Attention,
    DeltaRule,
    Experts,
    Linear,
    Norm,
    Recurrence,
    Table,
    Vector,
)


@dataclass(frozen=True)
class Routing:
    experts: int
    active: int
    weights: int  # of one expert

    def chosen(self, rows: float) -> float:
        """How many experts a step's rows reach, if the router spreads them evenly."""
        return self.experts * (1 - math.pow(1 - self.active / self.experts, max(1, rows)))


@dataclass
class Stage:
    """Operations that run for the same rows."""

    weights: int = 0  # of the matrices that every row goes through
    routings: Counter[Routing] = field(default_factory=Counter)  # with how many layers have each
    attentions: list[Attention] = field(default_factory=list)
    recurrent_products: int = 0  # multiply-adds for a row

    @property
    def products(self) -> int:
        """Multiply-adds of the matrices, for a row."""
        return self.weights + sum(n * r.active * r.weights for r, n in self.routings.items())

    def weights_read(self, rows: float) -> float:
        return self.weights + sum(n * r.chosen(rows) * r.weights for r, n in self.routings.items())


class Stages:
    """Runs a network's forward pass to count its work. In place of a tensor, each operation gets
    the stage that the tensor's rows belong to. The output head is in neither stage.
    """

    def __init__(self, network: Network) -> None:
        self.body, self.tail = Stage(), Stage()  # for every token, and for those that need logits
        self._narrow = self.tail if network.head else self.body
        network.forward(self)

    def embed(self, tokens: Table, positions: Table | None = None) -> Stage:
        return self.body

    def linear(
        self, x: Stage, weight: Linear, *, norm: Norm | None = None, add: Stage | None = None
    ) -> Stage:
        x.weights += weight.outputs * weight.inputs
        return x

    def attend(self, qkv: Stage, attention: Attention, *, outputs_only: bool = False) -> Stage:
        stage = self._narrow if outputs_only else qkv
        stage.attentions.append(attention)
        return stage

    def outputs(self, x: Stage) -> Stage:
        return self._narrow

    def tap(self, x: Stage, layer: int) -> bool:
        return True

    def normalise(
        self, x: Stage, norm: Norm, *, add: Stage | None = None, scale: Vector | None = None
    ) -> Stage:
        return x

    def gate(self, x: Stage, gates: Stage, first: int, count: int) -> Stage:
        return x

    def route(self, x: Stage, experts: Experts, *, norm: Norm, add: Stage | None = None) -> Stage:
        one = experts.experts[0]
        weights = sum(matrix.outputs * matrix.inputs for matrix in (one.up, one.down))
        x.routings[Routing(len(experts.experts), experts.active, weights)] += 1
        return self.linear(x, experts.router)

    def recur(self, x: Stage, recurrence: Recurrence) -> Stage:
        # The memory is written and read, and the delta rule reads it once more, for the key.
        passes = 3 if isinstance(recurrence, DeltaRule) else 2
        x.recurrent_products += recurrence.convolution.kernel.size
        x.recurrent_products += passes * math.prod(recurrence.memory)
        return x
