"""Random ggml blocks, as the weights of a small network."""

import zlib
from functools import cache

import gguf
import numpy as np

from rowmill.backends.stored import StoredRows
from rowmill.backends.weights import Linear
from rowmill.models.synthetic import RandomWeights

# Where a block's float16 scales lie, if not at its start.
HALVES = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2]}
HALVES |= {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ2_0": [64], "MXFP4": []}


def dequantised(data, kind):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


@cache
def random_blocks(kind, rows, inputs, seed=0):
    """Every bit of the codes and small scales is random. Weights are about inputs**-0.5."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(rows, inputs // size, block_bytes), dtype=np.uint8)
    shape, places = (*blocks.shape[:2], 1), HALVES.get(kind, [0])
    scales = [random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape) for _ in places]
    if kind == "MXFP4":
        blocks[..., 0] = random.integers(120, 123, shape[:2])
    factor = 1.0
    for _ in range(2):
        for place, scale in zip(places, scales, strict=True):
            blocks[..., place : place + 2] = (scale * factor).astype("<f2").view(np.uint8)
        factor = inputs**-0.5 / dequantised(blocks.reshape(rows, -1), kind).std()
    return blocks.reshape(rows, -1)


def with_extreme_codes(data, kind):
    """In the first four rows, every byte but the floats is 0x00, 0xFF, 0x80 or 0x77."""
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    floats = [place + half for place in HALVES.get(kind, [0]) for half in (0, 1)] or [0]
    small_scales = range(192, 208) if kind == "Q6_K" else ()
    others = np.setdiff1d(np.arange(block_bytes), [*floats, *small_scales])
    blocks = data.reshape(len(data), -1, block_bytes).copy()
    blocks[:4, :, others] = np.array([0x00, 0xFF, 0x80, 0x77], np.uint8)[:, None, None]
    return blocks.reshape(data.shape)


class RandomBlocks(RandomWeights):
    """`kinds` maps the name of a part or a table to its type, with None for all the others."""

    def __init__(self, network, kinds, scale=1.0):
        super().__init__(network)
        self._kinds, self._scale = kinds, scale
        self.key += repr(kinds)

    def data(self, weight):
        weight = getattr(weight, "tied", None) or weight
        if isinstance(weight, Linear):
            shapes = [(part.name, part.outputs, weight.inputs) for part in weight.parts]
        else:
            shapes = [(weight.name, weight.rows, weight.width)]
        for name, *shape in shapes:
            kind = self._kinds.get(name, self._kinds[None])
            yield kind, random_blocks(kind, *shape, zlib.crc32(name.encode()))

    def stored(self, weight):
        return tuple(
            StoredRows(kind, len(data), self._scale, lambda start, stop, own=data: own[start:stop])
            for kind, data in self.data(weight)
        )

    def rows(self, weight, start, stop):
        parts = [dequantised(data, kind) for kind, data in self.data(weight)]
        return np.concatenate(parts)[start:stop] * np.float32(self._scale)
