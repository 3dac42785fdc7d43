"""Hands each operation of a network's program to the extension's model, which replays them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rowmill.backends.cpu.contents import Packed
from rowmill.backends.cpu.program import (
    Attend,
    Dispatch,
    Embed,
    Gate,
    Multiply,
    Normalise,
    Program,
    Recur,
    Select,
    Tap,
)
from rowmill.backends.protocol import Network
from rowmill.backends.weights import Attention, Linear, Weight

PackedWeights = Mapping[Weight | None, Packed | None]  # None maps to None


def load_program(
    model: Any, network: Network, packed: PackedWeights, terms: Mapping[Linear, Sequence[object]]
) -> None:
    """`terms` has each adapter's low-rank product for a matrix."""
    program = Program(network)
    homes = program.homes()
    made = {h: model.add_tensor(h.width, h.outputs_only) for h in dict.fromkeys(homes.values())}
    slot = {tensor: made[home] for tensor, home in homes.items()}
    for operation in program.operations:
        out = slot[operation.out]
        match operation:
            case Embed(tokens, positions):
                model.add_embed(packed[tokens], packed[positions], out)
            case Multiply(x, weight, norm, add):
                model.add_linear(packed[weight], packed[norm], terms[weight], slot[x], out, add)
            case Attend(x, attention):
                attention = _normalise_across_heads(model, attention, packed, slot[x])
                model.add_attend(attention, packed, slot[x], out)
            case Select(x):
                model.add_outputs(slot[x], out)
            case Tap(x, layer):
                model.add_tap(slot[x], layer)
            case Normalise(x, norm, add, scale):
                columns = norm.size, 0, x.width
                model.add_normalise(packed[norm], *columns, packed[scale], slot[x], out, add)
            case Gate(gates, first, count):
                model.add_gate(slot[gates], first, count, out)
            case Dispatch(x, experts, norm, add):
                model.add_route(experts, norm, packed, slot[x], out, add)
            case Recur(x, recurrence):
                model.add_recur(recurrence, packed, slot[x], out)
    if head := network.head:
        norm, cap = network.final_norm, head.soft_cap or 0.0
        model.set_head(packed[head], packed[norm], terms[head], cap, slot[program.result])


def _normalise_across_heads(
    model: Any, attention: Attention, packed: PackedWeights, qkv: int
) -> Attention:
    """The kernels see one head at a time, so a wider norm runs before them, in place."""
    queries = attention.heads * attention.head_size
    for name, first in (("q_norm", 0), ("k_norm", queries)):
        norm = getattr(attention, name)
        if norm and norm.size != attention.head_size:
            assert not attention.gated, "the gates would lie among the queries"
            model.add_normalise(packed[norm], norm.size, first, norm.size, None, qkv, qkv, False)
            without: dict[str, Any] = {name: None}
            attention = replace(attention, **without)
    return attention
