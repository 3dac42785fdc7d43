"""What differs between the CPU and a CUDA device: transfers, memory and graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rowmill.errors import RefusedError

AMPERE = (8, 0)  # the first compute capability with bfloat16, and the first that Triton supports
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "can't allocate memory", "not enough memory")

Replay = Callable[[], tuple[Tensor, ...]]


def default_precision(device: str) -> str:
    if device == "cpu":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= AMPERE else "float16"


def activation_type(device: str, precision: str) -> torch.dtype:
    """int8 concerns the weights alone: activations then have the device's default."""
    default = default_precision(device)
    if precision == "bfloat16" and default == "float16":
        raise RefusedError(
            f"{device} ({torch.cuda.get_device_name(device)}) has no bfloat16. "
            "Use --precision float16."
        )
    dtype: torch.dtype = getattr(torch, default if precision == "int8" else precision)
    return dtype


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, the driver and the CPU's allocator each raise a plain RuntimeError of their own."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


class Device:
    """A device that the host waits for, such as the CPU. Memory is taken as it is needed."""

    queued = False  # True: work is asynchronous, steps use graphs, and the cache is fixed
    processors = 1

    def __init__(self, name: str = "cpu") -> None:
        self.name = name
        self.place = torch.device(name)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Every use of the device happens inside this."""
        with torch.inference_mode():
            yield

    def upload(self, host: NDArray[Any], into: Tensor | None = None) -> Tensor:
        values = torch.from_numpy(host)
        return values.to(self.place) if into is None else into.copy_(values)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Start copying. Calling the result waits for these tensors, and for no later work."""
        return lambda: [tensor.cpu().numpy() for tensor in tensors]

    def capture(self, work: Replay) -> Replay:
        """Record `work` without running it. A replay's result lasts until any other replay."""
        raise NotImplementedError

    def peak_bytes(self, work: Callable[[], None]) -> int:
        """The most memory that `work` takes beyond what is held now."""
        raise NotImplementedError

    def free_bytes(self) -> int:
        raise NotImplementedError

    def forget_graphs(self) -> None:
        """The caller has dropped every replay."""

    def release(self) -> None:
        """Hand back the memory that no tensor uses."""


class CudaDevice(Device):
    """All work goes to one stream of our own, which is also the one that graphs are captured on."""

    queued = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.processors = torch.cuda.get_device_properties(self.place).multi_processor_count
        self._stream = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self.place), torch.cuda.stream(self._stream):
            yield

    def upload(self, host: NDArray[Any], into: Tensor | None = None) -> Tensor:
        # No waiting: PyTorch keeps pinned memory from reuse until the copies that read it are done.
        pinned = torch.from_numpy(host).pin_memory()
        if into is None:
            return pinned.to(self.place, non_blocking=True)
        return into.copy_(pinned, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        pinned = [
            torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True)
            for t in tensors
        ]
        copied = self._stream.record_event()

        def wait() -> list[NDArray[Any]]:
            copied.synchronize()
            return [tensor.numpy() for tensor in pinned]

        return wait

    def capture(self, work: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph or pinned memory would break the capture
        try:
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                result = work()
        finally:
            if collecting:
                gc.enable()

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return result

        return replay

    def peak_bytes(self, work: Callable[[], None]) -> int:
        self.release()
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_reserved(self.place)
        work()
        return torch.cuda.max_memory_reserved(self.place) - before

    def free_bytes(self) -> int:
        self.release()
        return torch.cuda.mem_get_info(self.place)[0]

    def forget_graphs(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # a pool dies with its last graph

    def release(self) -> None:
        self._stream.synchronize()
        torch.cuda.empty_cache()


def open_device(name: str) -> Device:
    return Device() if name == "cpu" else CudaDevice(name)
