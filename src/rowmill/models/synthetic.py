"""Random weights, for measuring and testing a shape without its checkpoint."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rowmill.backends.protocol import Network
from rowmill.backends.weights import Floats, Linear, Norm, Table
from rowmill.models.architectures import build_network
from rowmill.models.checkpoint import expected_tensors
from rowmill.models.digest import text_digest
from rowmill.models.files import WEIGHTS

_BLOCK_ROWS = 64  # each block has its own random stream, so any range of rows can be asked for
_SPREAD = 2.0  # of a matrix's outputs for inputs of unit size: attention and logits are not flat


class RandomWeights:
    """A WeightSource. Gains and biases are random too, so that dropping one shows."""

    def __init__(self, network: Network, seed: int = 0) -> None:
        self._seed = seed
        self.key = text_digest("random", str(seed), repr(list(network.weights)))

    def rows(self, weight: Linear | Table, start: int, stop: int) -> Floats:
        if isinstance(weight, Linear) and weight.tied:
            weight = weight.tied
        width = weight.inputs if isinstance(weight, Linear) else weight.width
        blocks = range(start // _BLOCK_ROWS, -(-stop // _BLOCK_ROWS))
        values = np.concatenate([self._noise(weight.name, b, _BLOCK_ROWS, width) for b in blocks])
        return values[start % _BLOCK_ROWS :][: stop - start] * np.float32(_SPREAD * width**-0.5)

    def bias(self, weight: Linear | Norm) -> Floats:
        size = weight.outputs if isinstance(weight, Linear) else weight.size
        return self._noise(f"{weight.name}.bias", 0, size) * np.float32(0.2)

    def gain(self, norm: Norm) -> Floats:
        return np.float32(1) + self._noise(norm.name, 0, norm.size) * np.float32(0.2)

    def shares(self, weight: Linear) -> bool:
        return weight.tied is not None

    def _noise(self, name: str, block: int, *shape: int) -> Floats:
        """Mean 0 and variance 1. Uniform, which is drawn several times faster than normal."""
        stream = np.random.default_rng([self._seed, zlib.crc32(name.encode()), block])
        return (stream.random(shape, dtype=np.float32) - np.float32(0.5)) * np.float32(12**0.5)


def write_random_checkpoint(
    folder: Path, config: Mapping[str, Any], seed: int = 0, dtype: DTypeLike = np.float32
) -> None:
    """Write config.json and the RandomWeights of that seed. The caller adds a tokenizer."""
    from safetensors.numpy import save_file

    network = build_network(config)
    source = RandomWeights(network, seed)
    tensors = {}

    def keep(name: str, values: Floats) -> None:
        tensors[name] = np.ascontiguousarray(values, dtype)

    for weight in network.weights:
        if isinstance(weight, Table):
            keep(f"{weight.name}.weight", source.rows(weight, 0, weight.rows))
        elif isinstance(weight, Norm):
            keep(f"{weight.name}.weight", source.gain(weight))
            keep(f"{weight.name}.bias", source.bias(weight))
        elif not weight.tied:
            start = 0
            for part in weight.parts:
                rows = source.rows(weight, start, start + part.outputs)
                keep(f"{part.name}.weight", rows.T if weight.transposed else rows)
                keep(f"{part.name}.bias", source.bias(weight)[start : start + part.outputs])
                start += part.outputs
    wanted = {name: tensors[name] for name, _ in expected_tensors(network) if name in tensors}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(dict(config), indent=2), "utf-8")
    save_file(wanted, folder / WEIGHTS, metadata={"format": "pt"})
