"""Runs decode steps as CUDA graphs: one for each padded size, captured when it first occurs."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from torch import Tensor

from rowmill.backends.torch.devices import Device, Replay, is_out_of_memory
from rowmill.backends.torch.staging import StagingBuffer, Tensors

log = logging.getLogger(__name__)

ForwardPass = Callable[[Mapping[str, Tensors]], Tensor]


@dataclass(frozen=True)
class _Graph:
    words: Tensor  # the step's staging buffer on the device, which is the graph's only input
    tokens: Tensor  # a view of the words
    replay: Replay


class Graphs:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._graphs: dict[Hashable, _Graph] = {}
        self._may_capture = True

    def run(self, forward: ForwardPass, staged: StagingBuffer, chosen: Tensor | None) -> Tensor:
        """The result must be used before the next call. `chosen` is as for `carry`."""
        if graph := self._graphs.get(form := staged.form):
            self._device.upload(staged.words, into=graph.words)
            carry(graph.tokens, chosen)
            return graph.replay()
        words = self._device.upload(staged.words)
        step = staged.views(words)
        tokens = step["rows"]["tokens"]
        carry(tokens, chosen)
        # This run gives the answer. It also compiles the kernels, which cannot happen in a capture.
        result = forward(step)
        if self._may_capture:
            try:
                replay = self._device.capture(lambda: forward(step))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._device.release()
                self.clear()  # graphs share a pool and cuBLAS's workspace, so they go together
                self._may_capture = False
                log.warning("There is no memory for CUDA graphs. Decoding will be slower.")
            else:
                self._graphs[form] = _Graph(words, tokens, replay)
        return result

    def clear(self) -> None:
        self._graphs.clear()
        self._device.forget_graphs()
        self._may_capture = True


def carry(tokens: Tensor, chosen: Tensor | None) -> None:
    """Given the last step's `chosen` tokens, `tokens` are indices into them: look them up."""
    if chosen is not None:
        tokens.copy_(chosen.index_select(0, tokens))
