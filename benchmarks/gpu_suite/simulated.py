"""A GPU that does no arithmetic, and takes the time that `rowmill plan` gives the real one.

The model is two values a head wide, but has the real one's layers, heads and vocabulary. So the
host plans, lays out and launches what it would for the real one. Triton's kernels, the matrix
products and the cache's copies return at once, and made-up tokens come back.

This file also runs on release 7198a0a.
"""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from gpu_suite.simulated_job import Simulation
from rowmill.backends.torch.backend import TorchBackend
from rowmill.backends.torch.devices import Device

COUNTED_STEPS = 16  # counting launches slows a step, so only one in this many is counted
WORDS = range(1000, 30_000)  # tokens that are ordinary text


class SimulatedGpu(Device):
    queued = True
    processors = 132

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.busy_seconds = 0.0
        self.free_at = 0.0  # when all the work so far is done
        self.layers_due = self.head_due = 0.0  # of the step that is being started
        random = np.random.default_rng(0)
        self._tokens = random.integers(WORDS.start, WORDS.stop, 2**20, np.int32)
        self._tokens[random.random(2**20) < simulation.end_chance] = simulation.end_token
        self._logits = -random.random(2**16, np.float32)
        self._drawn = 0

    def launch(self) -> None:
        """A step's layers begin with its first launch."""
        self.counts["launches"] += 1
        if self.layers_due:
            self._work(self.layers_due)
            self.layers_due = 0.0

    def upload(self, host: Any, into: Any = None) -> Any:
        self.counts["copies"] += 1
        pinned = torch.from_numpy(host.copy())  # as the real one copies to pinned memory
        return pinned if into is None else into.copy_(pinned)

    def download(self, tensors: Sequence[Any]) -> Callable[[], list[Any]]:
        self.counts["copies"] += len(tensors)
        self._work(self.head_due)
        self.head_due, done_at = 0.0, self.free_at
        arrays = [self._made_up(tensor) for tensor in tensors]

        def wait() -> list[Any]:
            self._wait(done_at)
            return arrays

        return wait

    def capture(self, work: Callable[[], Any]) -> Callable[[], Any]:
        self._wait(self.free_at)  # as PyTorch does
        self.counts["captures"] += 1
        result = work()

        def replay() -> Any:
            self.counts["replayed steps"] += bool(self.layers_due)
            self.launch()
            return result

        return replay

    def peak_bytes(self, work: Callable[[], None]) -> int:
        return 0

    def free_bytes(self) -> int:
        return 2**30

    def _work(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.perf_counter()) + seconds
        self.busy_seconds += seconds

    def _wait(self, until: float) -> None:
        if (seconds := until - time.perf_counter()) > 0:
            time.sleep(seconds)

    def _made_up(self, tensor: Any) -> Any:
        count = tensor.numel()
        if tensor.is_floating_point():
            return self._logits[:count].reshape(tensor.shape)
        self._drawn = (self._drawn + count) % (len(self._tokens) - 2**12)
        return self._tokens[self._drawn : self._drawn + count]


class _Operations(TorchDispatchMode):
    """Counts the operations of PyTorch's that would each launch a kernel."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would be imported, in the middle of a timing

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.overloadpacket.__name__
        self._counts["launches"] += not (function.is_view or "empty" in name or name == "zero_")
        return function(*args, **(kwargs or {}))


class SimulatedBackend(TorchBackend):
    def __init__(self, simulation: Simulation) -> None:
        self._gpu = SimulatedGpu(simulation)
        super().__init__(self._gpu, "float32", 1, triton=True)
        self._simulation = simulation
        self._began: tuple[float, float, float] | None = None
        self._ended = 0.0, 0.0, 0.0
        self._launches: list[int] = []  # of each counted step

    if hasattr(TorchBackend, "start"):

        def start(self, step: Any) -> Any:
            ask = self._timed(step, super().start)
            return lambda queries: self._noted(self._counted(ask, queries))

    else:

        def run(self, step: Any) -> Any:
            return self._noted(self._timed(step, super().run))

    def close(self) -> None:
        if self._began is not None:
            seconds, thread, process = np.subtract(self._ended, self._began).tolist()
            figures = {
                **self._gpu.counts,
                "launches": float(np.mean(self._launches or [0])),
                "seconds": seconds,
                "busy seconds": self._gpu.busy_seconds,
                "thread seconds": thread,
                "process seconds": process,
            }
            Path(self._simulation.figures).write_text(json.dumps(figures), "utf-8")
        super().close()

    def _timed(self, step: Any, start: Callable[[Any], Any]) -> Any:
        gpu, simulation = self._gpu, self._simulation
        self._began = self._began or _clocks()
        gpu.layers_due, gpu.head_due = simulation.card.seconds(step, simulation.scored)
        gpu.counts["steps"] += 1
        gpu.counts["sequences"] += len(step.adapters)
        if gpu.counts["steps"] % COUNTED_STEPS == 0:
            self._launches.append(0)
        return self._counted(start, step)

    def _counted(self, call: Callable[[Any], Any], argument: Any) -> Any:
        counts = self._gpu.counts
        if counts["steps"] % COUNTED_STEPS:
            return call(argument)
        before = counts["launches"] + counts["copies"]
        with _Operations(counts):
            result = call(argument)
        self._launches[-1] += counts["launches"] + counts["copies"] - before
        return result

    def _noted(self, wait: Callable[[], Any]) -> Callable[[], Any]:
        def noted() -> Any:
            answers, self._ended = wait(), _clocks()
            return answers

        return noted


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


def _skip_arithmetic(gpu: SimulatedGpu) -> None:
    def kernel(*args: Any, **options: Any) -> None:
        gpu.launch()

    def sampler(*args: Any, **options: Any) -> None:
        gpu.launch()
        args[-5].zero_()  # its tokens, which the next step looks up in the embedding

    def linear(x: Any, weight: Any, bias: Any = None) -> Any:
        gpu.launch()
        return x.new_empty(len(x), len(weight))

    def add_product(y: Any, x: Any, weight: Any) -> Any:
        gpu.launch()
        return y

    def copies_slots(index: Any) -> bool:
        return type(index) is tuple and type(index[0]) is slice and type(index[1]) is torch.Tensor

    def read(tensor: Any, index: Any) -> Any:
        return gpu.launch() if copies_slots(index) else get_item(tensor, index)

    def write(tensor: Any, index: Any, values: Any) -> None:
        return gpu.launch() if copies_slots(index) else set_item(tensor, index, values)

    get_item, set_item = torch.Tensor.__getitem__, torch.Tensor.__setitem__
    torch.Tensor.__getitem__, torch.Tensor.__setitem__ = read, write
    KernelInterface.__getitem__ = lambda own, grid: sampler if own.__name__ == "_draw" else kernel
    torch.nn.functional.linear = linear
    torch.Tensor.addmm_ = add_product


def load_simulated(simulation: Simulation, settings: Any) -> Any:
    """A worker's loader: the real one, with a GPU's budget and the simulated backend."""
    with contextlib.suppress(ImportError):
        from rowmill.engine import loader  # where the release has it
    with contextlib.suppress(ImportError):
        from rowmill.executors import loader
    backend = SimulatedBackend(simulation)
    _skip_arithmetic(backend._gpu)
    loader._backend = lambda settings: backend
    return loader.load_engine(
        replace(settings, device="cuda:0", backend="torch", precision="float32")
    )
