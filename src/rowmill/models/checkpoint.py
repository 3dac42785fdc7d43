"""A folder of safetensors as a source of a network's weights."""

import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from rowmill.backends.protocol import Network
from rowmill.backends.weights import Floats, Linear, Norm, Part, Table
from rowmill.errors import RefusedError
from rowmill.models.adapter import LoadedAdapter
from rowmill.models.digest import file_digest, text_digest
from rowmill.models.files import weight_files
from rowmill.models.tensors import StoredTensor, list_tensors

log = logging.getLogger(__name__)

# Older checkpoints store these constants beside the weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_COMPARED_ROWS = 1024
_TIE_ROWS = 256
_BF16_ROUNDING = 2**-7


def expected_tensors(network: Network) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and stored shape of every tensor, a tied head's included."""
    for weight in network.weights:
        if isinstance(weight, Table):
            yield f"{weight.name}.weight", (weight.rows, weight.width)
        elif isinstance(weight, Norm):
            yield f"{weight.name}.weight", (weight.size,)
            if weight.centred:
                yield f"{weight.name}.bias", (weight.size,)
        else:
            for part in weight.parts:
                shape = (part.outputs, weight.inputs)
                yield f"{part.name}.weight", shape[::-1] if weight.transposed else shape
                if weight.bias:
                    yield f"{part.name}.bias", (part.outputs,)


class Checkpoint:
    """Checks every name and shape when it is made, and reads data only when asked."""

    def __init__(
        self, folder: str | Path, network: Network, merge: LoadedAdapter | None = None
    ) -> None:
        self._folder = Path(folder)
        self._network = network
        self._merge = merge
        self._files = weight_files(self._folder)
        self._tensors = self._match({n: t for f in self._files for n, t in list_tensors(f).items()})
        self._transposed: tuple[str, Floats] | None = None  # the latest such matrix, whole
        self._check_tie()
        if merge:
            self.check_adapter(merge)

    @cached_property
    def key(self) -> str:
        layout = repr(list(expected_tensors(self._network)))
        merged = self._merge.key if self._merge else ""
        return text_digest(*map(file_digest, self._files), layout, merged)

    def rows(self, weight: Linear | Table, start: int, stop: int) -> Floats:
        if isinstance(weight, Table):
            return self._tensors[f"{weight.name}.weight"].read(start, stop)
        blocks = []
        for part in weight.parts:
            low, high = max(start, 0), min(stop, part.outputs)
            if low < high:
                blocks.append(self._part_rows(weight, part, low, high))
            start, stop = start - part.outputs, stop - part.outputs
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def bias(self, weight: Linear | Norm) -> Floats:
        modules = weight.parts if isinstance(weight, Linear) else (weight,)
        return np.concatenate([self._tensors[f"{module.name}.bias"].read() for module in modules])

    def gain(self, norm: Norm) -> Floats:
        return self._tensors[f"{norm.name}.weight"].read()

    def shares(self, weight: Linear) -> bool:
        """Whether the matrix still equals its tied table: a merged adapter may change it alone."""
        return weight.tied is not None and not (self._merge and weight.name in self._merge.terms)

    def check_adapter(self, adapter: LoadedAdapter) -> None:
        """Refuse an adapter whose copies of base weights differ: PEFT would load them over ours."""
        for name, copy in adapter.base_copies.items():
            own = self._tensors[name]
            for start in range(0, own.shape[0], _COMPARED_ROWS):
                stop = min(start + _COMPARED_ROWS, own.shape[0])
                if not _alike(copy.read(start, stop), own.read(start, stop)):
                    raise RefusedError(
                        f"{copy.name} in {copy.path} differs from the model's {name}. Use the base "
                        "model that the adapter was trained on, or merge the two with PEFT."
                    )

    def _check_tie(self) -> None:
        """A head that was trained apart differs in every row, so the first few show it."""
        head = self._network.head
        if head.tied is None:
            return
        own, table = (self._tensors[f"{weight.name}.weight"] for weight in (head, head.tied))
        stop = min(_TIE_ROWS, head.outputs)
        if own is not table and not _alike(own.read(0, stop), table.read(0, stop)):
            raise RefusedError(
                f"{own.name} in {self._folder} differs from {table.name}, though config.json ties "
                "the two. If the head was trained apart, set tie_word_embeddings to false there."
            )

    def _part_rows(self, weight: Linear, part: Part, start: int, stop: int) -> Floats:
        tensor = self._tensors[f"{part.name}.weight"]
        if weight.transposed:
            latest = self._transposed
            if latest is None or latest[0] != part.name:
                latest = self._transposed = (part.name, tensor.read())
            block = latest[1][:, start:stop].T.copy()
        else:
            block = tensor.read(start, stop)
        if self._merge and (term := self._merge.terms.get(part.name)):
            block += term.up[start:stop] @ term.down
        return block

    def _match(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        def find(name: str) -> StoredTensor | None:
            # A checkpoint of the bare model lacks the leading "model." or "transformer.".
            bare = name if name.startswith("lm_head.") else name.partition(".")[2]
            return stored.get(name) or stored.get(bare)

        twins = {}
        if table := self._network.head.tied:
            pair = (f"{self._network.head.name}.weight", f"{table.name}.weight")
            twins = {pair[0]: pair[1], pair[1]: pair[0]}
        tensors = {}
        for name, shape in expected_tensors(self._network):
            tensor = find(name) or find(twins.get(name, name))
            if tensor is None:
                raise RefusedError(
                    f"{self._folder} has no tensor {name}, which its config.json calls for. "
                    "Check that the config and the weights belong together."
                )
            tensor.check(shape, "config.json")
            tensors[name] = tensor
        used = {tensor.name for tensor in tensors.values()}
        if unused := sorted(n for n in stored if n not in used and not n.endswith(_BUFFERS)):
            log.warning(
                "config.json has no use for %d of the tensors in %s, such as %s. They are ignored.",
                len(unused),
                self._folder,
                unused[0],
            )
        return tensors


def _alike(first: Floats, second: Floats) -> bool:
    return np.allclose(first, second, rtol=_BF16_ROUNDING, atol=1e-6)
