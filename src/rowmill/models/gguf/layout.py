"""Finds each of a network's tensors in a GGUF file, and what the converter did to it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rowmill.backends.protocol import Network
from rowmill.backends.trace import Trace
from rowmill.backends.weights import DeltaRule, Linear, Norm, Table, Vector
from rowmill.errors import RefusedError
from rowmill.models.gguf.index import GgufIndex
from rowmill.models.gguf.names import fused_name, gguf_names
from rowmill.models.gguf.tensors import GgufTensor, Permutation, Run
from rowmill.models.tensors import damaged

# Their RoPE pairs neighbouring values, where the originals pair the two halves of a head.
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
# RoPE's options, and the parts that see, hear or draft.
_NOT_RUN = re.compile(r"rope_|(v|a|mm|mtp|model\.vision_tower)\.")
_LAYER = re.compile(r"blk\.(\d+)\.(attn_[kv](_norm)?\.)?")


def match_gguf(network: Network, index: GgufIndex) -> dict[str, GgufTensor]:
    """By the original's names, with a tensor for each expert. Every shape is checked."""
    finder = _Finder(network, index)
    tensors: dict[str, GgufTensor] = {}
    for weight in network.weights:
        if isinstance(weight, Table):
            for table in filter(None, (weight, weight.plus_first_row_of)):
                name = f"{table.name}.weight"
                tensors[name] = finder.whole(name, (table.rows, table.width))
        elif isinstance(weight, Vector):
            tensors[weight.name] = finder.whole(weight.name, weight.shape)
        elif isinstance(weight, Norm):
            for ending in filter(None, (weight.tensor, "bias" if weight.centred else None)):
                name = f"{weight.name}.{ending}"
                tensors[name] = replace(
                    finder.whole(name, (weight.size,)), plus_one=weight.plus_one
                )
        elif weight.tied:
            tensors[f"{weight.name}.weight"] = tensors[f"{weight.tied.name}.weight"]
        else:
            tensors.update(finder.parts(weight, "weight", (weight.inputs,)))
            tensors.update(finder.parts(weight, "bias", ()) if weight.bias else ())
    finder.check_all_used()
    return tensors


class _Finder:
    def __init__(self, network: Network, index: GgufIndex) -> None:
        self._index, self._shape = index, network.shape
        self._paths = [Path(file) for file in index.files]
        self._unused = set(index.tensors)
        trace = Trace.of(network)
        self._rule = next((r for r in trace.recurrences if isinstance(r, DeltaRule)), None)

    def whole(self, original: str, shape: tuple[int, ...]) -> GgufTensor:
        return self._tensor(original, shape, [self._run(self._names(original)[0], shape)])

    def parts(
        self, weight: Linear, ending: str, row: tuple[int, ...]
    ) -> Iterator[tuple[str, GgufTensor]]:
        """`row` is the shape of one output's values."""
        names = [self._names(f"{part.name}.{ending}") for part in weight.parts]
        for part, own in zip(weight.parts, names, strict=True):
            stack = (part.stacked.experts,) if part.stacked else ()
            expert = part.stacked.expert if part.stacked else 0
            if len(own) > 1:  # its tensors divide its rows as they like
                runs = [self._run(name, (self._rows(name), *row)) for name in own]
                if sum(run.rows for run in runs) != part.outputs:
                    raise self._misshapen(own[0], (part.outputs // len(own), *row))
            else:
                # Parts with one name are fused, unless they are the same part twice.
                sharers = [p for p, n in zip(weight.parts, names, strict=True) if n == own]
                total = sum(p.outputs for p in set(sharers))
                first = sum(p.outputs for p in sharers[: sharers.index(part)])
                run = self._run(own[0], (*stack, total, *row), len(stack) + 1)
                offset = run.offset + (expert * total + first) * run.row_bytes
                runs = [replace(run, offset=offset, rows=part.outputs)]
            original = f"{part.name}.{ending}"
            yield original, self._tensor(original, (part.outputs, *row), runs)

    def check_all_used(self) -> None:
        """A tensor that is left over, such as a bias or a scale, would have changed the answers."""
        layers, borrowing = self._shape.layers, self._shape.borrowing_layers
        for name in sorted(self._unused):
            layer = _LAYER.match(name)
            if layer and int(layer[1]) >= (layers - borrowing if layer[2] else layers):
                continue
            if not _NOT_RUN.match(name):
                raise RefusedError(
                    f"{self._index.label} has a tensor {name:.80}, which rowmill's "
                    f"{self._index.architecture} has no use for, so its answers would be wrong. "
                    "Use another file, or the model's original safetensors."
                )

    def _names(self, original: str) -> list[str]:
        """The file's tensors that hold one of the original's."""
        ways, known = gguf_names(original), self._index.tensors
        for names in (*ways, [fused_name(ways[0][0]) or ""]):
            if all(name in known for name in names):
                return names
        raise damaged(self._index.label, f"it has no tensor {ways[0][0]}")

    def _rows(self, name: str) -> int:
        return self._index.tensors[name].shape[0]

    def _run(self, name: str, shape: tuple[int, ...], leading: int = 1) -> Run:
        """A whole tensor, whose rows are those of the `leading` axes."""
        entry, rows = self._index.tensors[name], math.prod(shape[:leading])
        stored, wanted = ([size for size in own if size != 1] for own in (entry.shape, shape))
        # Mamba's norm has a row for each group.
        if stored != wanted and (len(shape) > 1 or math.prod(stored) != shape[0]):
            raise self._misshapen(name, shape)
        if (
            entry.type not in ("F32", "F16", "BF16")
            and math.prod(shape[leading:]) != entry.shape[-1]
        ):
            raise damaged(self._index.label, f"{name} cannot be in {entry.type}")
        self._unused.discard(name)
        return Run(
            self._paths[entry.file], name, entry.type, entry.offset, rows, entry.size // rows
        )

    def _misshapen(self, name: str, shape: tuple[int, ...]) -> RefusedError:
        stored = list(self._index.tensors[name].shape)
        how = f"{name} has shape {stored}, but its header calls for {list(shape)}"
        return damaged(self._index.label, how)

    def _tensor(self, original: str, shape: tuple[int, ...], runs: Sequence[Run]) -> GgufTensor:
        rows: Permutation | None = None
        columns = None
        if self._index.architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.", original):
            pairs = np.arange(shape[0]).reshape(-1, self._shape.head_size // 2, 2)
            rows = pairs.swapaxes(1, 2).ravel()
        elif (rule := self._rule) and rule.heads != rule.key_heads and ".linear_attn." in original:
            if ".out_proj." in original:
                columns = _value_heads(rule, shape[1], rule.head_size)
            elif re.search(r"\.(in_proj_qkv|in_proj_z|conv1d)\.", original):
                rows = _value_heads(rule, shape[0], rule.head_size)
            elif ".norm." not in original:
                rows = _value_heads(rule, shape[0], 1)
        ordered = tuple(replace(run, order=rows) for run in runs)
        return GgufTensor(shape, ordered, columns, decay=original.endswith(".A_log"))


def _value_heads(rule: DeltaRule, count: int, size: int) -> Permutation:
    """They end the axis. The file has every key head's first value head, then every second."""
    before = count - rule.heads * size
    tiled = np.arange(before, count).reshape(-1, rule.key_heads, size)
    return np.concatenate([np.arange(before), tiled.swapaxes(0, 1).ravel()])
