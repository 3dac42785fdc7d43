"""The reference backend's cache and recurrent states. Both grow as they are used."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rowmill.backends.protocol import Shape
from rowmill.backends.weights import Floats


@dataclass(frozen=True)
class RecurrentState:
    """What one layer keeps for one sequence, in the shapes of its `LayerState`."""

    history: Floats
    memory: Floats


class Memory:
    def __init__(self, shape: Shape, page_size: int) -> None:
        self.shape = shape
        self._page_size = page_size
        self._caches = [np.zeros((0, 2, c.kv_heads, c.head_size), np.float32) for c in shape.caches]
        self._states: dict[tuple[int, int], RecurrentState] = {}  # by layer and state

    def cache(self, layer: int) -> Floats:
        """[slots, 2, kv_heads, head_size]."""
        return self._caches[layer]

    def reach(self, page: int, windowed_page: int) -> None:
        """Grow the caches to hold these pages. Untouched zeros take no memory."""
        for layer, cache in enumerate(self._caches):
            last = windowed_page if self.shape.caches[layer].window else page
            if (slots := (last + 1) * self._page_size) > len(cache):
                self._caches[layer] = np.zeros((2 * slots, *cache.shape[1:]), np.float32)
                self._caches[layer][: len(cache)] = cache

    def copy_state(self, layer: int, before: int | None, after: int) -> RecurrentState:
        """Set state `after` to state `before`, or to zeros, and return it."""
        if before is None or (layer, before) not in self._states:  # an earlier step stopped short
            own = self.shape.states[layer]
            state = RecurrentState(
                np.zeros(own.history, np.float32), np.zeros(own.memory, np.float32)
            )
        else:
            old = self._states[layer, before]
            state = RecurrentState(old.history.copy(), old.memory.copy())
        self._states[layer, after] = state
        return state

    def read(self, pages: Sequence[int], tokens: int) -> bytes:
        """A row for each slot, with the layers side by side."""
        slots = self._slots(pages)
        rows = np.concatenate([c[slots].reshape(len(slots), -1) for c in self._caches], axis=1)
        rows[tokens:] = 0
        return rows.tobytes()

    def write(self, pages: Sequence[int], data: bytes) -> None:
        self.reach(max(pages), max(pages))
        slots = self._slots(pages)
        rows = np.frombuffer(data, np.float32).reshape(len(slots), -1)
        ends = np.cumsum([cache.values for cache in self.shape.caches])
        for cache, values in zip(self._caches, np.split(rows, ends[:-1], axis=1), strict=True):
            cache[slots] = values.reshape(-1, *cache.shape[1:])

    def _slots(self, pages: Sequence[int]) -> np.ndarray:
        return np.ravel(np.array(pages)[:, None] * self._page_size + np.arange(self._page_size))
