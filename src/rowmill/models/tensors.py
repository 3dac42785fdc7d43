"""Reads safetensors files a few rows at a time.

The safetensors library maps a whole file, and every page that it touches counts towards peak
memory. Plain reads keep a load near the size of the packed weights.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.weights import Floats
from rowmill.errors import RefusedError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_STORAGE: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_ELEMENTS = _STORAGE | {"U8": np.dtype("u1")}
_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_FP4_PAIRS = np.array([(low, high) for high in _FP4 for low in _FP4], np.float32)  # by byte
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file

    def check(self, shape: tuple[int, ...], according_to: str) -> None:
        if self.dtype not in _STORAGE:
            raise RefusedError(
                f"{self.name} in {self.path} is stored as {self.dtype}. "
                "Use weights in fp32, fp16 or bf16."
            )
        if self.shape != shape:
            raise RefusedError(
                f"{self.name} in {self.path} has shape {list(self.shape)}, "
                f"but {according_to} calls for {list(shape)}."
            )

    def entry(self, index: int) -> "StoredTensor":
        """One entry of the first axis."""
        size = math.prod(self.shape[1:]) * _ELEMENTS[self.dtype].itemsize
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size)

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        """A range of the first axis, as float32."""
        stored = self.read_raw(start, stop)
        if self.dtype == "BF16":  # the upper half of a float32
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return finite(stored.astype(np.float32, copy=False), self.path, self.name)

    def read_raw(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        stop = self.shape[0] if stop is None else stop
        stored = np.empty((stop - start, *self.shape[1:]), _ELEMENTS[self.dtype])
        first = self.offset + start * math.prod(self.shape[1:]) * stored.itemsize
        read_into(stored, self.path, first, self.name)
        return stored


@dataclass(frozen=True)
class Mxfp4Tensor:
    """[..., rows, columns] in blocks of 32 four-bit floats, each with a power of two as scale."""

    blocks: StoredTensor  # [..., rows, columns / 32, 16] bytes, the low half of a byte first
    scales: StoredTensor  # [..., rows, columns / 32]: the exponent, plus 127

    def check(self, shape: tuple[int, ...], according_to: str) -> None:
        groups = (*shape[:-1], shape[-1] / 32)
        for tensor, wanted in ((self.blocks, (*groups, 16)), (self.scales, groups)):
            if (tensor.dtype, tensor.shape) != ("U8", wanted):
                raise RefusedError(
                    f"{tensor.name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, but "
                    f"{according_to} calls for {list(shape)} in MXFP4."
                )

    def entry(self, index: int) -> "Mxfp4Tensor":
        return Mxfp4Tensor(self.blocks.entry(index), self.scales.entry(index))

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        blocks, exponents = self.blocks.read_raw(start, stop), self.scales.read_raw(start, stop)
        values = _FP4_PAIRS[blocks].reshape(*exponents.shape, 32)
        with np.errstate(over="ignore"):
            values = np.ldexp(values, exponents[..., None].astype(np.int32) - 127)
        return finite(values.reshape(*exponents.shape[:-1], -1), self.scales.path, self.scales.name)


def read_into(array: NDArray[Any], path: Path, offset: int, name: str) -> None:
    """Fill a contiguous array from a file. `name` is the tensor's, for the message."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(array.reshape(-1).view(np.uint8).data)
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from error
    if count != array.nbytes:
        raise damaged(path, f"it ends inside {name}")


def finite(values: Floats, path: Path, name: str) -> Floats:
    if not np.isfinite(values).all():
        raise damaged(path, f"{name} holds NaN or infinity")
    return values


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Read a file's header, and check it against the file's length."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
            if opening == _LFS_POINTER:
                raise RefusedError(
                    f"{path} is a Git LFS pointer, not the weights. "
                    "Run `git lfs pull` in its folder, or use the model's Hub id."
                )
            length = int.from_bytes(opening[:8], "little")
            if not 2 <= length <= min(size - 8, MAX_HEADER_BYTES):
                raise damaged(path, "it has no whole safetensors header")
            file.seek(8)
            text = file.read(length)
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        entries = {k: v for k, v in json.loads(text).items() if k != "__metadata__"}
        tensors = {name: _parse(path, name, entry, 8 + length) for name, entry in entries.items()}
        end = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, "its header cannot be understood") from error
    if end > size:
        raise damaged(path, f"it was cut off at {size:,} of {end:,} bytes")
    return tensors


def _parse(path: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    begin, end = entry["data_offsets"]
    dtype, shape = entry["dtype"], tuple(entry["shape"])
    if not all(type(number) is int and number >= 0 for number in (begin, end, *shape)):
        raise ValueError(name)
    if dtype in _ELEMENTS and end - begin != math.prod(shape) * _ELEMENTS[dtype].itemsize:
        raise ValueError(name)
    return StoredTensor(path, name, dtype, shape, data_start + begin)


def damaged(path: Path | str, how: str) -> RefusedError:
    return RefusedError(f"{path} is damaged: {how}. Delete it and download it again.")
