"""The cost model of `plan` and `sweep`: a roofline for each part of a step.

A step has three parts: the layers' matrices, attention and the output head. Each must read its
bytes and do its arithmetic. The slower of the two is its floor. Real kernels overlap them only
in part, which shows most where they are equal, so an estimate is the root of their summed squares.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal

from rowmill.backends.cpu.limits import Rates
from rowmill.backends.protocol import PAGE_SIZE
from rowmill.planning.sizing import WIDTHS, Replica
from rowmill.planning.subject import layer_linears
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
        shape, linears = replica.network.shape, layer_linears(replica.network)
        sizes = [linear.outputs * linear.inputs for linear in linears]
        self._rates = rates
        self._floor = floor
        self._layers = shape.layers
        self._step_tokens = replica.budget.step_tokens
        self._weights = sum(sizes)
        # What follows the last layer's keys and values runs only for tokens that need logits.
        self._tail = sum(sizes[-(len(sizes) // shape.layers - 1) :])
        self._head = shape.vocabulary * shape.hidden
        self._weight_bytes = WIDTHS[replica.precision]
        self._token_bytes = replica.page_bytes / PAGE_SIZE
        self._pair_ops = 4 * shape.heads * shape.head_size  # a score, then its share of the values

    def of(self, waves: Iterable[Wave]) -> Phases:
        prefill = decode = Cost()
        for wave in waves:
            prefill += self._prefill(wave)
            decode += self._decode(wave)
        return Phases(prefill, decode)

    def _prefill(self, wave: Wave) -> Cost:
        steps = max(1.0, wave.computed / self._step_tokens)
        products = wave.computed * (self._weights - self._tail) + wave.sequences * self._tail
        pairs = wave.pairs * (self._layers - 1) + wave.lengths
        cost = self._matrices(steps * self._weights, products)
        cost += self._attention(wave.distinct * (steps + 1) / 2, pairs)
        return cost + self._matrices(min(steps, wave.drawn) * self._head, wave.drawn * self._head)

    def _decode(self, wave: Wave) -> Cost:
        """The average step, times the steps. A shared prefix is read once a step."""
        if not wave.decode_steps:
            return Cost()
        rows, written = wave.decoded / wave.decode_steps, wave.decoded / 2
        weights = self._weights + self._head
        step = self._matrices(weights, rows * weights)
        step += self._attention(wave.distinct + written, (wave.lengths + written) * self._layers)
        return step * wave.decode_steps

    def _matrices(self, weights_read: float, products: float) -> Cost:
        rate = self._rates.matmul_ops_per_second
        return self._part(weights_read * self._weight_bytes, 2 * products, rate)

    def _attention(self, tokens_read: float, pairs: float) -> Cost:
        rate = self._rates.attention_ops_per_second
        return self._part(tokens_read * self._token_bytes, pairs * self._pair_ops, rate)

    def _part(self, read: float, ops: float, ops_per_second: float) -> Cost:
        reading, computing = read / self._rates.bytes_per_second, ops / ops_per_second
        seconds = max(reading, computing) if self._floor else math.hypot(reading, computing)
        if reading > computing:
            return Cost(read, ops, bandwidth_seconds=seconds)
        return Cost(read, ops, compute_seconds=seconds)
