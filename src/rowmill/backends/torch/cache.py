"""The KV cache and the recurrent states on a device."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rowmill.backends.protocol import Shape

# The scheduler's page p is our page p + 1. Rows of padding write to page 0, and only they read it.
SPARE_PAGES = 1
# The scheduler's state s is our state s + 2. State 0 stays zero, and rows of padding write to 1.
ZERO_STATE, PADDING_STATE, SPARE_STATES = 0, 1, 2


class KVCache:
    """Slots that nothing has written hold anything, NaN included: readers must mask them."""

    def __init__(
        self, shape: Shape, page_size: int, place: torch.device, dtype: torch.dtype
    ) -> None:
        self._caches = shape.caches
        self._page_size, self._place, self._dtype = page_size, place, dtype
        value_bytes = page_size * dtype.itemsize
        self.page_bytes = value_bytes * sum(c.values for c in shape.caches)
        self.windowed_bytes = value_bytes * sum(c.values for c in shape.caches if c.window)
        self.pages = self.windowed_pages = 0
        # By `Attention.layer`: [2, slots, kv_heads, head_size]
        self.layers = [
            torch.empty(2, 0, c.kv_heads, c.head_size, dtype=dtype, device=place)
            for c in shape.caches
        ]

    def resize(self, pages: int, windowed_pages: int) -> None:
        """Copies the contents to new memory, so graphs captured before it must be dropped."""
        self.layers = [
            self._resized(old, windowed_pages if cache.window else pages)
            for cache, old in zip(self._caches, self.layers, strict=True)
        ]
        self.pages, self.windowed_pages = pages, windowed_pages

    def reach(self, page: int, windowed_page: int) -> None:
        """Grow to hold these pages."""
        if page >= self.pages or windowed_page >= self.windowed_pages:
            self.resize(_reaching(self.pages, page), _reaching(self.windowed_pages, windowed_page))

    def read(self, pages: Sequence[int], tokens: int) -> bytes:
        """A row for each slot, with each layer's [2, kv_heads, head_size] side by side."""
        slots = self._slots(pages)
        rows = torch.cat([layer[:, slots].transpose(0, 1).flatten(1) for layer in self.layers], 1)
        rows[tokens:] = 0
        return rows.view(torch.uint8).cpu().numpy().tobytes()

    def write(self, pages: Sequence[int], data: bytes) -> None:
        slots = self._slots(pages)
        rows = torch.frombuffer(bytearray(data), dtype=self._dtype).view(len(slots), -1)
        columns = list(accumulate(cache.values for cache in self._caches[:-1]))
        parts = rows.to(self._place).tensor_split(columns, dim=1)
        for layer, part in zip(self.layers, parts, strict=True):
            layer[:, slots] = torch.unflatten(part, 1, (2, *layer.shape[2:])).transpose(0, 1)

    def _resized(self, old: Tensor, pages: int) -> Tensor:
        slots = (pages + SPARE_PAGES) * self._page_size
        if slots == old.shape[1]:
            return old
        new = old.new_empty(2, slots, *old.shape[2:])
        new[:, : old.shape[1]] = old[:, :slots]
        return new

    def _slots(self, pages: Sequence[int]) -> Tensor:
        firsts = (torch.tensor(list(pages), dtype=torch.long) + SPARE_PAGES) * self._page_size
        return (firsts[:, None] + torch.arange(self._page_size)).flatten().to(self._place)


class StateStore:
    """By a Recurrence's `layer`, and then by state. All are float32."""

    def __init__(self, shape: Shape, place: torch.device) -> None:
        def spares(size: tuple[int, ...]) -> Tensor:
            return torch.zeros(SPARE_STATES, *size, dtype=torch.float32, device=place)

        self.count = 0
        self.histories = [spares(state.history) for state in shape.states]
        self.memories = [spares(state.memory) for state in shape.states]

    def grow(self, count: int) -> None:
        """Copies the contents to new memory, so graphs captured before it must be dropped."""

        def grown(old: Tensor) -> Tensor:
            new = old.new_zeros(count + SPARE_STATES, *old.shape[1:])
            new[: len(old)] = old
            return new

        self.histories, self.memories = [*map(grown, self.histories)], [*map(grown, self.memories)]
        self.count = count

    def reach(self, state: int) -> None:
        if state >= self.count:
            self.grow(_reaching(self.count, state))


def _reaching(count: int, index: int) -> int:
    return count if index < count else 2 * (index + 1)
