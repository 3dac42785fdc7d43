"""The network that a model's name stands for, found without its weights."""

from collections.abc import Mapping
from typing import Any

from rowmill.backends.protocol import Network
from rowmill.backends.weights import Linear, Norm, Table, Weight
from rowmill.models.config import read_config
from rowmill.models.hub import locate, on_disk
from rowmill.models.shapes import known_config


def find_config(model: str) -> Mapping[str, Any]:
    """From this machine, else from the shapes that rowmill knows by name, else from the Hub."""
    if folder := on_disk(model):
        return read_config(folder)
    return known_config(model) or read_config(locate(model, weights=False))


def parameters(network: Network) -> int:
    """A tied head counts once."""
    return sum(_values(weight) for weight in network.weights)


def _values(weight: Weight) -> int:
    if isinstance(weight, Table):
        return weight.rows * weight.width
    if isinstance(weight, Norm):
        return weight.size * (1 + weight.centred)
    return 0 if weight.tied else weight.outputs * (weight.inputs + weight.bias)


def layer_linears(network: Network) -> list[Linear]:
    """Every matrix but the output head, in the order of use."""
    return [w for w in network.weights if isinstance(w, Linear) and w is not network.head]
