"""The limits of a device on this machine, measured in about a second."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rowmill.backends.cpu import limits
from rowmill.backends.cpu.limits import Rates
from rowmill.backends.memory import available_bytes
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.extras import require

log = logging.getLogger(__name__)

_SECONDS = 0.25  # for each limit
_STREAMED_BYTES = 256 * 2**20  # well beyond a processor's caches
_WIDTH = 4096
_LEAST_SHARE = 0.7  # of one core, that measuring gets on an idle machine


def free_bytes(device: str) -> int:
    if device == "cpu":
        return available_bytes()
    torch = require("torch", extra="torch", purpose=f"Using {device}")
    try:
        return int(torch.cuda.mem_get_info(device)[0])
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RefusedError(f"{device} cannot be opened ({cause}). See nvidia-smi.") from error


def measure_rates(settings: EngineSettings) -> Rates:
    """With the backend's own library. The settings must name a backend and a precision."""
    started, used = time.perf_counter(), time.process_time()
    rates = _measure(settings)
    share = (time.process_time() - used) / (time.perf_counter() - started)
    if settings.backend == "cpu" and share < _LEAST_SHARE:
        log.warning("Other programs keep this machine busy, so its limits measure low.")
    return rates


def _measure(settings: EngineSettings) -> Rates:
    assert settings.precision is not None
    if settings.backend == "cpu":
        return limits.measure(settings.precision, settings.threads or 1)
    if settings.backend == "reference":
        return _products(lambda *shape: np.ones(shape, np.float32), 256, lambda: None)

    torch = require("torch", extra="torch", purpose=f"The {settings.backend} backend")
    device, on_gpu = settings.device, settings.device != "cpu"
    widened = "float16" if on_gpu else "float32"
    dtype = getattr(torch, widened if settings.precision == "int8" else settings.precision)
    if settings.threads and not on_gpu:
        torch.set_num_threads(settings.threads)
    rates = _products(
        lambda *shape: torch.randn(shape, dtype=dtype, device=device),
        2 * _WIDTH if on_gpu else 256,
        (lambda: torch.cuda.synchronize(device)) if on_gpu else (lambda: None),
    )
    if on_gpu:
        torch.cuda.empty_cache()
    return rates


def _products(make: Callable[..., Any], rows: int, wait: Callable[[], object]) -> Rates:
    """One row against a large matrix is bound by memory, and many rows by arithmetic."""
    x = make(rows, _WIDTH)
    large = make(_STREAMED_BYTES // (_WIDTH * x.itemsize), _WIDTH)
    part = large[: min(rows * 4, _WIDTH)]
    streamed = _STREAMED_BYTES / _best_seconds(lambda: x[:1] @ large.T, wait)
    ops = 2 * rows * _WIDTH * len(part) / _best_seconds(lambda: x @ part.T, wait)
    return Rates(streamed, ops, ops, ops)


def _best_seconds(work: Callable[[], object], wait: Callable[[], object]) -> float:
    """Calls are queued four at a time, which hides a GPU's launch behind the previous call."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _SECONDS:
        started = time.perf_counter()
        for _ in range(4):
            work()
        wait()
        times.append(time.perf_counter() - started)
    return min(times) / 4
