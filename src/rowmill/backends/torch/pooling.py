"""Pools a step's hidden states on the device, so that only two rows a span and layer come back."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rowmill.backends.step import Pooled, Step
from rowmill.backends.torch.devices import Device


class Pooler:
    def __init__(self, device: Device, step: Step) -> None:
        self._device = device
        self._step = step
        self._found: dict[int, Tensor] = {}  # by layer: [sums and last, spans that want it, hidden]

    def tap(self, x: Tensor, layer: int) -> bool:
        if spans := [span for span in self._step.spans if layer in span.layers]:
            upload = self._device.upload
            tokens = np.concatenate([np.arange(span.start, span.stop) for span in spans])
            owners = np.arange(len(spans)).repeat([span.stop - span.start for span in spans])
            last = x[upload(np.array([span.stop - 1 for span in spans]))].float()
            sums = torch.zeros_like(last).index_add_(0, upload(owners), x[upload(tokens)].float())
            self._found[layer] = torch.stack([sums, last])
        return layer != self._step.depth

    def download(self) -> Callable[[], list[Pooled]]:
        """Start copying. Calling the result waits, and answers each span."""
        fetched = self._device.download(list(self._found.values()))

        def wait() -> list[Pooled]:
            spans = self._step.spans
            answers = [Pooled.before(span) for span in spans]
            for layer, arrays in zip(self._found, fetched(), strict=True):
                wanting = [index for index, span in enumerate(spans) if layer in span.layers]
                for index, sums, last in zip(wanting, *arrays, strict=True):
                    at = spans[index].layers.index(layer)
                    answers[index].sums[at] += sums
                    answers[index].last[at] = last
            return answers

        return wait
