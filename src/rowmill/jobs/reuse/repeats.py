"""Which items may occur twice in a job, so that all the others can skip the search for an equal."""

import mmap
from collections.abc import Callable, Hashable

_MASK = 2**20 - 1


class Repeats:
    """A Bloom filter of fixed size. It never misses a repeat. Of a million distinct items it
    suspects under 1%, and of twenty million nearly all, which only costs time.
    """

    def __init__(self) -> None:
        self.known = False  # every item has been noted; until then, any may repeat
        self._twice = mmap.mmap(-1, _MASK + 1)  # mapped, so that a small job touches little of it

    def noter(self) -> Callable[[Hashable], None]:
        """Call it with each item. The 4 MB of those seen once last only as long as it does."""
        seen, twice = memoryview(mmap.mmap(-1, 4 * (_MASK + 1))).cast("I"), self._twice
        patterns = [1 << (n & 31) | 1 << (n >> 5) | 1 << (n * 11 // 7 & 31) for n in range(1024)]

        def note(item: Hashable) -> None:
            code = hash(item)
            place, bits = code & _MASK, patterns[code >> 54]
            if (word := seen[place]) & bits == bits:
                twice[place] = 1
            else:
                seen[place] = word | bits

        return note

    def __contains__(self, item: object) -> bool:
        return self._twice[hash(item) & _MASK] == 1
