"""The cost model of `plan` and `sweep`: a roofline for each part of a step.

A step has three parts: the layers' matrices, attention with any recurrent layers, and the output
head. Each must read its bytes and do its arithmetic. The slower of the two is its floor. Real
kernels overlap them only in part, which shows most where they are equal, so an estimate is the root
of their summed squares.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal

from rowmill.backends.cpu.limits import Rates
from rowmill.backends.protocol import PAGE_SIZE
from rowmill.planning.arithmetic import Stage, Stages
from rowmill.planning.sizing import Replica
from rowmill.planning.workload import Wave

Bound = Literal["bandwidth", "compute"]


@dataclass(frozen=True)
class Cost:
    bytes: float = 0.0
    ops: float = 0.0
    bandwidth_seconds: float = 0.0  # in parts that wait for memory
    compute_seconds: float = 0.0  # in the others

    @property
    def seconds(self) -> float:
        return self.bandwidth_seconds + self.compute_seconds

    @property
    def bound(self) -> Bound:
        return "bandwidth" if self.bandwidth_seconds > self.compute_seconds else "compute"

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Cost":
        return Cost(*(times * value for value in astuple(self)))


@dataclass(frozen=True)
class Phases:
    prefill: Cost
    decode: Cost

    @property
    def whole(self) -> Cost:
        return self.prefill + self.decode


class CostModel:
    def __init__(self, replica: Replica, rates: Rates, *, floor: bool) -> None:
        shape, head = replica.network.shape, replica.network.head
        stages = Stages(replica.network)
        self._rates = rates
        self._floor = floor
        self._step_tokens = replica.budget.step_tokens
        self._body, self._tail = stages.body, stages.tail
        self._head = head.outputs * head.inputs if head else 0
        self._weight_bytes = replica.bytes_a_weight
        self._state_bytes = 2 * shape.state_bytes  # a step reads a state and writes it
        self._recurrent_ops = 2 * stages.body.recurrent_products
        # The next three are by window. A layer that borrows a cache reads it again.
        self._body_pair_ops, self._tail_pair_ops = _pair_ops(stages.body), _pair_ops(stages.tail)
        self._page_bytes: Counter[int | None] = Counter()
        for own in stages.body.attentions + stages.tail.attentions:
            self._page_bytes[own.window] += replica.layer_page_bytes(shape.caches[own.layer])

    def of(self, waves: Iterable[Wave]) -> Phases:
        prefill = decode = Cost()
        for wave in waves:
            prefill += self._prefill(wave)
            decode += self._decode(wave)
        return Phases(prefill, decode)

    def _prefill(self, wave: Wave) -> Cost:
        steps = max(1.0, wave.computed / self._step_tokens)
        body, tail = self._body, self._tail
        weights = body.weights_read(wave.computed / steps)
        weights += tail.weights_read(wave.sequences / steps)
        products = wave.computed * body.products + wave.sequences * tail.products
        read = (wave.sequences + steps - 1) * self._state_bytes
        ops = float(wave.computed * self._recurrent_ops)
        for window, reach in wave.reaches.items():
            tokens = min(wave.distinct * (steps + 1) / 2, wave.distinct + steps * reach.window)
            read += tokens * self._page_bytes[window] / PAGE_SIZE
            ops += reach.pairs * self._body_pair_ops[window]
            ops += reach.last_pairs * self._tail_pair_ops[window]
        cost = self._matrices(steps * weights, products) + self._attention(read, ops)
        return cost + self._matrices(min(steps, wave.drawn) * self._head, wave.drawn * self._head)

    def _decode(self, wave: Wave) -> Cost:
        """The average step, times the steps."""
        if not wave.decode_steps:
            return Cost()
        rows, body, tail = wave.decoded / wave.decode_steps, self._body, self._tail
        weights = body.weights_read(rows) + tail.weights_read(rows) + self._head
        products = rows * (body.products + tail.products + self._head)
        read, ops = rows * self._state_bytes, rows * self._recurrent_ops
        for window, reach in wave.reaches.items():
            read += reach.decode_tokens * self._page_bytes[window] / PAGE_SIZE
            ops += reach.decode_pairs * (self._body_pair_ops[window] + self._tail_pair_ops[window])
        return (self._matrices(weights, products) + self._attention(read, ops)) * wave.decode_steps

    def _matrices(self, weights_read: float, products: float) -> Cost:
        rate = self._rates.matmul_ops_per_second
        return self._part(weights_read * self._weight_bytes, 2 * products, rate)

    def _attention(self, read: float, ops: float) -> Cost:
        return self._part(read, ops, self._rates.attention_ops_per_second)

    def _part(self, read: float, ops: float, ops_per_second: float) -> Cost:
        reading, computing = read / self._rates.bytes_per_second, ops / ops_per_second
        seconds = max(reading, computing) if self._floor else math.hypot(reading, computing)
        if reading > computing:
            return Cost(read, ops, bandwidth_seconds=seconds)
        return Cost(read, ops, compute_seconds=seconds)


def _pair_ops(stage: Stage) -> Counter[int | None]:
    """By window, for a query and a key: a score, then its share of the values."""
    ops: Counter[int | None] = Counter()
    for attention in stage.attentions:
        ops[attention.window] += 4 * attention.heads * attention.head_size
    return ops
