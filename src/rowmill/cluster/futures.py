"""Waits that Ctrl-C can end. On Windows it cannot interrupt a lock, so these wake often."""

import math
import time
from collections.abc import Collection
from concurrent.futures import Future, wait
from typing import Any, TypeVar

_TICK = 0.2

T = TypeVar("T")


def wait_for(futures: Collection[Future[Any]], seconds: float | None = None) -> None:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while not all(map(Future.done, futures)) and (left := deadline - time.monotonic()) > 0:
        wait(futures, min(left, _TICK))


def awaited(future: Future[T]) -> T:
    wait_for([future])
    return future.result()
