"""A model's folder, of safetensors or for a GGUF file, as a source of a network's weights."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import numpy as np

from rowmill.backends.protocol import Network
from rowmill.backends.stored import StoredRows
from rowmill.backends.weights import Floats, Linear, Norm, Part, Table, Vector
from rowmill.errors import RefusedError
from rowmill.models.adapter import LoadedAdapter
from rowmill.models.digest import file_digest, text_digest
from rowmill.models.files import weight_files
from rowmill.models.gguf.index import is_gguf, read_index
from rowmill.models.gguf.tensors import GgufTensor
from rowmill.models.layout import FileTensor, expected_tensors, match_tensors
from rowmill.models.tensors import StoredTensor, list_tensors

_COMPARED_ROWS = 1024
_TIE_ROWS = 256
_BF16_ROUNDING = 2**-7


class Checkpoint:
    """Checks every name and shape when it is made, and reads data only when asked."""

    def __init__(
        self, folder: str | Path, network: Network, merge: LoadedAdapter | None = None
    ) -> None:
        self._folder = Path(folder)
        self._network = network
        self._merge = merge
        self._files = weight_files(self._folder)
        self._tensors: Mapping[str, FileTensor | GgufTensor]
        if is_gguf(self._folder):
            from rowmill.models.gguf.layout import match_gguf

            self._tensors = match_gguf(network, read_index(self._folder))
        else:
            stored = {name: t for file in self._files for name, t in list_tensors(file).items()}
            self._tensors = match_tensors(network, stored, self._folder)
        self._transposed: tuple[FileTensor, Floats] | None = None  # the latest such matrix, whole
        self._check_tie()
        if merge:
            self.check_adapter(merge)

    @cached_property
    def key(self) -> str:
        layout = repr(list(expected_tensors(self._network)))
        merged = self._merge.key if self._merge else ""
        # What is done to a tensor as it is read: the fields that a weight's repr leaves out.
        changes = [
            f"{weight.name} {field.name} {value}"
            for weight in self._network.weights
            for field in fields(weight)
            if not field.repr and (value := getattr(weight, field.name)) != field.default
        ]
        return text_digest(*map(file_digest, self._files), layout, merged, *changes)

    def rows(self, weight: Linear | Table, start: int, stop: int) -> Floats:
        if isinstance(weight, Table):
            tensor = self._tensors[f"{weight.name}.weight"]
            rows = tensor.read(weight.skipped + start, weight.skipped + stop)
            if weight.plus_first_row_of:
                rows += self.rows(weight.plus_first_row_of, 0, 1)
            return _scaled(rows, weight.scale)
        blocks = []
        for part in weight.parts:
            low, high = max(start, 0), min(stop, part.outputs)
            if low < high:
                blocks.append(self._part_rows(weight, part, low, high))
            start, stop = start - part.outputs, stop - part.outputs
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def stored(self, weight: Linear | Table) -> tuple[StoredRows, ...] | None:
        """See `StoredSource`. Only a GGUF file has them."""
        if isinstance(weight, Table) and weight.plus_first_row_of:
            return None
        runs: list[StoredRows] = []
        for part in [weight] if isinstance(weight, Table) else weight.parts:
            tensor = self._tensors.get(f"{part.name}.weight")
            own = tensor.stored(weight.scale) if isinstance(tensor, GgufTensor) else None
            if own is None or (self._merge and part.name in self._merge.terms):
                return None
            runs += own
        return tuple(runs)

    def bias(self, weight: Linear | Norm) -> Floats:
        if isinstance(weight, Norm):
            return _scaled(self._tensors[f"{weight.name}.bias"].read(), weight.scale)
        return _scaled(np.concatenate([self._part_bias(p) for p in weight.parts]), weight.scale)

    def gain(self, norm: Norm | Vector) -> Floats:
        if isinstance(norm, Vector):
            return self._tensors[norm.name].read().ravel()
        if norm.tensor is None:
            return np.full(norm.size, norm.scale, np.float32)
        gain = self._tensors[f"{norm.name}.{norm.tensor}"].read()
        return _scaled(gain + np.float32(1) if norm.plus_one else gain, norm.scale)

    def shares(self, weight: Linear) -> bool:
        """Whether the matrix still equals its tied table: a merged adapter may change it alone."""
        return weight.tied is not None and not (self._merge and weight.name in self._merge.terms)

    def check_adapter(self, adapter: LoadedAdapter) -> None:
        """Refuse an adapter whose copies of base weights differ: PEFT would load them over ours."""
        for name, copy in adapter.base_copies.items():
            own = self._tensors[name]
            for start in range(0, copy.shape[0], _COMPARED_ROWS):
                stop = min(start + _COMPARED_ROWS, copy.shape[0])
                if not _alike(copy.read(start, stop), own.read(start, stop)):
                    raise RefusedError(
                        f"{copy.name} in {copy.path} differs from the model's {name}. Use the base "
                        "model that the adapter was trained on, or merge the two with PEFT."
                    )

    def _check_tie(self) -> None:
        """A head that was trained apart differs in every row, so the first few show it."""
        head = self._network.head
        if head is None or head.tied is None:
            return
        own, table = (self._tensors[f"{weight.name}.weight"] for weight in (head, head.tied))
        stop = min(_TIE_ROWS, head.outputs)
        if own is not table and not _alike(own.read(0, stop), table.read(0, stop)):
            raise RefusedError(
                f"{head.name}.weight in {self._folder} differs from {head.tied.name}.weight, "
                "though config.json ties the two. If the head was trained apart, set "
                "tie_word_embeddings to false there."
            )

    def _part_rows(self, weight: Linear, part: Part, start: int, stop: int) -> Floats:
        tensor: FileTensor | GgufTensor
        if (place := part.stacked) and place.name in self._tensors:
            tensor, first, step = self._expert(place.name, place.expert), place.first, place.step
        else:
            tensor, first, step = self._tensors[f"{part.name}.weight"], 0, 1
        low, high = first + start * step, first + (stop - 1) * step + 1
        if weight.transposed and isinstance(tensor, StoredTensor):
            latest = self._transposed
            if latest is None or latest[0] != tensor:
                latest = self._transposed = (tensor, tensor.read())
            block = latest[1][:, low:high:step].T.copy()
        else:
            block = np.ascontiguousarray(tensor.read(low, high)[::step])
        block = _scaled(block, weight.scale)
        if self._merge and (term := self._merge.terms.get(part.name)):
            block += term.up[start:stop] @ term.down
        return block

    def _part_bias(self, part: Part) -> Floats:
        if (place := part.stacked) and place.name in self._tensors:
            biases = self._expert(f"{place.name}_bias", place.expert).read()
            return biases[place.first :: place.step][: part.outputs]
        return self._tensors[f"{part.name}.bias"].read()

    def _expert(self, name: str, expert: int) -> FileTensor:
        stack = self._tensors[name]
        assert not isinstance(stack, GgufTensor)  # there, each expert has its own
        return stack.entry(expert)


def _scaled(values: Floats, scale: float) -> Floats:
    return values if scale == 1 else values * np.float32(scale)


def _alike(first: Floats, second: Floats) -> bool:
    return np.allclose(first, second, rtol=_BF16_ROUNDING, atol=1e-6)
