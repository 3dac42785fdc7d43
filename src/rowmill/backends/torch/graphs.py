"""Runs work as CUDA graphs: one for each padded form, captured when it occurs a second time."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from torch import Tensor

from rowmill.backends.torch.devices import Device, Replay, is_out_of_memory
from rowmill.backends.torch.staging import StagingBuffer, Tensors

log = logging.getLogger(__name__)

MAX_GRAPHS = 256  # each keeps its inputs, its results and the driver's copy of its launches

Inputs = Mapping[str, Tensors]


@dataclass(frozen=True)
class _Graph:
    words: Tensor  # its staging buffer on the device
    inputs: Inputs  # views of the words
    replay: Replay


class Graphs:
    """They share one pool of memory, so a replay's results last only until any other replay."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()  # forms that have run, and so have their kernels compiled
        self._too_many_rows = float("inf")

    def run(
        self,
        work: Callable[[Inputs], tuple[Tensor, ...]],
        rows: int,
        staged: StagingBuffer,
        prepare: Callable[[Inputs], None],
    ) -> tuple[Tensor, ...]:
        """`rows` and the form of `staged` must decide all that `work` launches.

        `prepare` runs between the upload and the work, outside the graph.
        """
        if graph := self._graphs.get(form := (rows, staged.form)):
            self._device.upload(staged.words, into=graph.words)
            prepare(graph.inputs)
            return graph.replay()
        words = self._device.upload(staged.words)
        inputs = staged.views(words)
        prepare(inputs)
        if len(self._graphs) < MAX_GRAPHS and rows < self._too_many_rows:
            if form in self._seen and (replay := self._capture(lambda: work(inputs), rows)):
                self._graphs[form] = _Graph(words, inputs, replay)
                return replay()
            self._seen.add(form)
        return work(inputs)

    def clear(self) -> None:
        self._graphs.clear()
        self._seen.clear()
        self._device.forget_graphs()

    def _capture(self, work: Replay, rows: int) -> Replay | None:
        try:
            return self._device.capture(work)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self._device.release()
        self.clear()  # graphs share a pool and cuBLAS's workspace, so they go together
        if self._too_many_rows == float("inf"):
            log.warning("There is no memory for CUDA graphs of large steps. Those will be slower.")
        self._too_many_rows = rows // 2 + 1
        return None
