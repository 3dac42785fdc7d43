"""Many small arrays, sent to the device in one copy."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rowmill.backends.torch.devices import Device

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]

_ALIGNMENT = 4  # words. Triton compiles a kernel again for a pointer that is not on 16 bytes.


class StagingBuffer:
    """Named groups of named arrays. Integers travel as int32, and the others as float32."""

    def __init__(self, **groups: Mapping[str, NDArray[Any]]) -> None:
        self._groups = groups
        self._starts: dict[tuple[str, str], int] = {}
        size = 0
        for group, arrays in groups.items():
            for name, array in arrays.items():
                self._starts[group, name] = size
                size += -(-array.size // _ALIGNMENT) * _ALIGNMENT
        self.words = np.zeros(max(size, _ALIGNMENT), np.int32)
        for (group, name), start in self._starts.items():
            array = groups[group][name]
            words = self.words.view(np.float32) if array.dtype.kind == "f" else self.words
            words[start : start + array.size] = array.ravel()

    @property
    def form(self) -> Hashable:
        """Buffers of one form have their arrays at the same places."""
        return tuple((group, name, self._groups[group][name].shape) for group, name in self._starts)

    def views(self, words: Tensor) -> dict[str, Tensors]:
        """The arrays within a copy of `self.words`."""
        groups: dict[str, Tensors] = {group: {} for group in self._groups}
        for (group, name), start in self._starts.items():
            array = self._groups[group][name]
            view = words[start : start + array.size].view(array.shape)
            groups[group][name] = view.view(torch.float32) if array.dtype.kind == "f" else view
        return groups

    def send(self, device: Device) -> dict[str, Tensors]:
        return self.views(device.upload(self.words))
