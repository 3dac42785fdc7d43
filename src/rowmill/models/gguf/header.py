"""Reads a GGUF file's metadata and its table of tensors, and checks both against its length.

The gguf package's reader makes several NumPy arrays for each token, and trusts every count.
"""

import math
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import IO, Any, TypeVar

import numpy as np
from gguf.constants import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
)

from rowmill.errors import RefusedError
from rowmill.models.gguf.index import TensorEntry
from rowmill.models.tensors import damaged

T = TypeVar("T")

MAX_HEADER_BYTES = 64 * 2**20  # Gemma 4's, with 262,144 tokens, has 16 MB
MAX_VALUES = 2**22  # in all its arrays together
MAX_ENTRIES = 2**16  # of tensors, and of keys
_READ_BYTES = 2**20
_LENGTH = struct.Struct("<Q")
_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull` beside it",
    b"<": "a web page, not the model. Download the file behind its download button",
    **dict.fromkeys(
        (b"lmgg", b"fmgg", b"tjgg"), "in GGML, the format before GGUF. Download a GGUF one"
    ),
}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]


def read_header(file: IO[bytes], name: str, place: int = 0) -> Header:
    """`name` is for messages. `place` is the file's among those of a split model."""
    reader = _HeaderReader(file, name)
    reader.check_format()
    tensor_count, key_count = reader.numbers("Q", 2)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(name, f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = _distinct(name, ((reader.text(), reader.value()) for _ in range(key_count)))
    listed = _distinct(name, (reader.tensor(place) for _ in range(tensor_count)))
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise damaged(name, f"its alignment is {alignment!r:.80}")
    start = end = reader.at + -reader.at % alignment
    tensors = {}
    for key, entry in sorted(listed.items(), key=lambda item: item[1].offset):
        if start + entry.offset < end:
            raise damaged(name, f"{key:.80} overlaps the tensor before it")
        tensors[key] = replace(entry, offset=start + entry.offset)
        end = start + entry.offset + entry.size
    if tensors and end > reader.size:
        raise damaged(name, f"it was cut off at {reader.size:,} of {end:,} bytes")
    return Header(metadata, tensors)


def _distinct(name: str, entries: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for key, value in entries:
        if key in found:
            raise damaged(name, f"its header names {key!r:.80} twice")
        found[key] = value
    return found


class _HeaderReader:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._data = bytearray(file.read(min(_READ_BYTES, self.size)))
        self._values = 0
        self.at = 0

    def check_format(self) -> None:
        if not self._data.startswith(b"GGUF"):
            if not self._data:
                raise damaged(self._name, "it is empty")
            kinds = (kind for start, kind in _OTHER_FILES.items() if self._data.startswith(start))
            kind = next(kinds, "not in GGUF format, despite its name. Download it again")
            raise RefusedError(f"{self._name} is {kind}.")
        _, version = self.numbers("I", 2)
        if version not in (2, 3):
            kind = f"version {version}" if version & 0xFFFF else "big-endian byte order"
            raise RefusedError(
                f"{self._name} is in GGUF's {kind}, and rowmill reads little-endian files of "
                "versions 2 and 3. Download a current one."
            )

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self._advance(count * struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self._data, start)

    def text(self) -> str:
        start = self._advance(_LENGTH.unpack_from(self._data, self._advance(8))[0])
        return self._data[start : self.at].decode("utf-8", "replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            (number,) = self.numbers(self._code(kind))
            # The shortest decimal that rounds to it: 1e-05, as the original config had.
            return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        self._values += count
        if self._values > MAX_VALUES:
            raise damaged(self._name, f"its header claims {self._values:,} values")
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(self._code(kind), count))

    def tensor(self, place: int) -> tuple[str, TensorEntry]:
        name, (rank,) = self.text(), self.numbers("I")
        if not 1 <= rank <= 4:
            raise damaged(self._name, f"{name:.80} claims {rank:,} dimensions")
        shape, (number,) = self.numbers("Q", rank)[::-1], self.numbers("I")
        if number not in GGML_QUANT_SIZES:
            raise RefusedError(
                f"{name:.80} in {self._name} has ggml type {number}, which the gguf package does "
                "not know. Use a common quantisation, such as Q4_K_M, or: pip install -U gguf"
            )
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block or not 0 < math.prod(shape) < 2**48:
            raise damaged(self._name, f"{name:.80} cannot be {list(shape)} in {kind.name}")
        size = math.prod(shape) // block * block_bytes
        return name, TensorEntry(place, kind.name, shape, self.numbers("Q")[0], size)

    def _code(self, kind: int) -> str:
        if kind not in _CODES:
            raise damaged(self._name, f"its header has a value of type {kind}")
        return _CODES[GGUFValueType(kind)]

    def _advance(self, count: int) -> int:
        """Where the next `count` bytes start."""
        start = self.at
        self.at += count
        if self.at > len(self._data):
            if self.at > MAX_HEADER_BYTES:
                raise damaged(self._name, f"its header claims {self.at:,} bytes or more")
            self._data += self._file.read(max(self.at - len(self._data), _READ_BYTES))
            if self.at > len(self._data):
                raise damaged(self._name, f"it was cut off in its header, at {self.size:,} bytes")
        return start
