"""Penalises the tokens that a sample already has, from a copy of them that stays on the device."""

from collections.abc import Mapping
from itertools import filterfalse

import numpy as np
import torch
from torch import Tensor

from rowmill.backends.step import History
from rowmill.backends.torch.devices import Device
from rowmill.backends.torch.layout import power_of_two
from rowmill.backends.torch.staging import StagingBuffer, Tensors

_BLOCK_ROWS = 64  # counted at a time, in a table as wide as the vocabulary


class DeviceHistories:
    """A sample keeps its line of the table for as long as it is in every step."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._table = torch.zeros(0, 0, dtype=torch.int32)  # [lines, tokens]
        self._lines: dict[History, int] = {}
        self._sent: dict[History, int] = {}  # how many of its tokens the table has

    def penalise(self, scores: Tensor, histories: Mapping[int, History]) -> None:
        """`histories` is by row of `scores`, which are changed in place."""
        own = list(histories.values())
        lengths = [len(history.tokens) for history in own]
        known, sent = self._lines, self._sent
        self._lines, self._sent = {}, {}  # until the table is written, in case that fails
        lines = {history: known[history] for history in own if history in known}
        self._reach(len(own), max(lengths))
        free = filterfalse(set(lines.values()).__contains__, range(len(self._table)))
        width, places, tokens = self._table.shape[1], list[int](), list[int]()
        for history, length in zip(own, lengths, strict=True):
            if history not in lines:
                lines[history] = next(free)
            first, start = lines[history] * width, sent.get(history, 0)
            places += range(first + start, first + length)
            tokens += history.tokens[start:]
        staged = StagingBuffer(
            new={"places": np.array(places, np.int32), "tokens": np.array(tokens, np.int32)},
            samples={
                "row": np.array(list(histories)),
                "line": np.array([lines[history] for history in own]),
                "length": np.array(lengths),
                "prompt": np.array([history.prompt for history in own]),
                "repetition": np.array([history.repetition for history in own], np.float32),
                "presence": np.array([history.presence for history in own], np.float32),
                "frequency": np.array([history.frequency for history in own], np.float32),
            },
        ).send(self._device)
        self._table.view(-1)[staged["new"]["places"]] = staged["new"]["tokens"]
        self._lines, self._sent = lines, dict(zip(own, lengths, strict=True))
        for start in range(0, len(own), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            samples = {name: values[block, None] for name, values in staged["samples"].items()}
            self._apply(scores, samples, max(lengths[block]))

    def _apply(self, scores: Tensor, samples: Tensors, width: int) -> None:
        """A token that comes twice is written twice with one value, as is a short line's last."""
        places = torch.arange(width, device=scores.device)
        tokens = self._table[samples["line"], places.minimum(samples["length"] - 1)].long()
        written = (places >= samples["prompt"]) & (places < samples["length"])
        counts = scores.new_zeros(len(tokens), scores.shape[1])
        counts = counts.scatter_add_(1, tokens, written.float()).gather(1, tokens)
        seen, repetition = scores[samples["row"], tokens], samples["repetition"]
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        seen -= (counts > 0) * samples["presence"] + counts * samples["frequency"]
        scores[samples["row"], tokens] = seen

    def _reach(self, lines: int, tokens: int) -> None:
        old = self._table
        if lines > len(old) or tokens > old.shape[1]:
            size = max(len(old), power_of_two(lines)), max(old.shape[1], power_of_two(tokens))
            self._table = torch.zeros(size, dtype=torch.int32, device=self._device.place)
            if old.numel():
                self._table[: len(old), : old.shape[1]] = old
