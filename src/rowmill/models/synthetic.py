"""Random weights, for measuring and testing a shape without its checkpoint."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rowmill.backends.protocol import Network
from rowmill.backends.weights import Floats, Linear, Norm, Part, Table, Vector
from rowmill.models.architectures import build_network
from rowmill.models.digest import text_digest
from rowmill.models.files import WEIGHTS
from rowmill.models.layout import expected_tensors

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

    def gain(self, norm: Norm | Vector) -> Floats:
        if isinstance(norm, Vector) and norm.size > 1:
            return self._noise(norm.name, 0, norm.size)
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
    """Write config.json and the RandomWeights of that seed. The caller adds a tokenizer.

    They are written as the stored tensors, so a Checkpoint applies the network's scales to them.
    """
    from safetensors.numpy import save_file

    network = build_network(config)
    source = RandomWeights(network, seed)
    shapes = dict(expected_tensors(network))
    tensors: dict[str, NDArray[Any]] = {}

    def keep(name: str, values: Floats) -> None:
        if name in shapes:
            tensors[name] = np.ascontiguousarray(values, dtype).reshape(shapes[name])

    def keep_part(weight: Linear, part: Part, rows: Floats, bias: Floats) -> None:
        if (place := part.stacked) is None:
            keep(f"{part.name}.weight", rows.T if weight.transposed else rows)
            keep(f"{part.name}.bias", bias)
            return
        for name, values in ((place.name, rows), (f"{place.name}_bias", bias)):
            if name in shapes:
                if name not in tensors:
                    tensors[name] = np.empty(shapes[name], dtype)
                own = tensors[name][place.expert]
                own = own.T if weight.transposed else own
                own[place.first :: place.step][: part.outputs] = values

    for weight in network.weights:
        if isinstance(weight, Table):
            for table in filter(None, (weight, weight.plus_first_row_of)):
                keep(f"{table.name}.weight", source.rows(table, 0, table.skipped + table.rows))
        elif isinstance(weight, Vector):
            keep(weight.name, source.gain(weight))
        elif isinstance(weight, Norm):
            keep(
                f"{weight.name}.{weight.tensor}", source.gain(weight) - np.float32(weight.plus_one)
            )
            keep(f"{weight.name}.bias", source.bias(weight))
        elif not weight.tied:
            start = 0
            for part in weight.parts:
                stop = start + part.outputs
                keep_part(
                    weight, part, source.rows(weight, start, stop), source.bias(weight)[start:stop]
                )
                start = stop
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(dict(config), indent=2), "utf-8")
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
