"""The KV cache on a device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.backends.protocol import Shape

# The scheduler's page p is our page p + 1. Rows of padding write to page 0, and only they read it.
SPARE_PAGES = 1


class KVCache:
    """Slots that nothing has written hold anything, NaN included: readers must mask them."""

    def __init__(
        self, shape: Shape, page_size: int, place: torch.device, dtype: torch.dtype
    ) -> None:
        self._page_size = page_size
        self._slot = (shape.layers, 2, shape.kv_heads, shape.head_size)
        self.page_bytes = page_size * torch.Size(self._slot).numel() * dtype.itemsize
        # [layers, 2, slots, kv_heads, head_size]
        self.memory = torch.empty(*self._slot[:2], 0, *self._slot[2:], dtype=dtype, device=place)

    @property
    def pages(self) -> int:
        return self.memory.shape[2] // self._page_size - SPARE_PAGES

    def resize(self, pages: int) -> None:
        """Copies the contents to new memory, so graphs captured before it must be dropped."""
        old, slots = self.memory, (pages + SPARE_PAGES) * self._page_size
        new = old.new_empty(*old.shape[:2], slots, *old.shape[3:])
        new[:, :, : old.shape[2]] = old[:, :, :slots]
        self.memory = new

    def read(self, pages: Sequence[int], tokens: int) -> bytes:
        """Slot by slot, each as [layers, 2, kv_heads, head_size]."""
        slots = self.memory[:, :, self._slots(pages)].permute(2, 0, 1, 3, 4).contiguous()
        slots[tokens:] = 0
        return slots.view(torch.uint8).cpu().numpy().tobytes()

    def write(self, pages: Sequence[int], data: bytes) -> None:
        slots = torch.frombuffer(bytearray(data), dtype=self.memory.dtype).to(self.memory.device)
        by_slot = slots.view(len(pages) * self._page_size, *self._slot)
        self.memory[:, :, self._slots(pages)] = by_slot.permute(1, 2, 0, 3, 4)

    def _slots(self, pages: Sequence[int]) -> Tensor:
        firsts = (torch.tensor(list(pages), dtype=torch.long) + SPARE_PAGES) * self._page_size
        return (firsts[:, None] + torch.arange(self._page_size)).flatten().to(self.memory.device)
