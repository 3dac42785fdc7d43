"""Which worker gets a request: the one that has its prefix cached, unless that one is too busy."""

from collections import OrderedDict
from collections.abc import Sequence

from rowmill.engine.request import Request

BLOCK = 16  # tokens; prefixes are remembered in whole blocks
REMEMBERED_BLOCKS = 1 << 15  # for each worker
# A sequence in flight weighs as much as this many prompt tokens to compute. So a shared system
# prompt does not pile every request on one worker, and a long document is not computed twice.
SEQUENCE_COST = 64


class Router:
    """It guesses at the workers' caches from what it sent them. A wrong guess only costs time."""

    def __init__(self, slots: int) -> None:
        self._seen: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(slots)]
        self._sequences = [0] * slots
        self._last_turn = [0] * slots
        self._turns = 0

    def assign(self, request: Request, slots: Sequence[int]) -> int:
        """Choose among `slots`, and count the request there until `release`."""
        blocks = _prefixes(request) if len(self._seen) > 1 else []
        slot = min(slots, key=lambda s: (self._cost(s, blocks), self._last_turn[s]))
        seen = self._seen[slot]
        for block in reversed(blocks):  # so that a prompt's tail is forgotten before its head
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > REMEMBERED_BLOCKS:
            seen.popitem(last=False)
        self._turns += 1
        self._last_turn[slot] = self._turns
        self._sequences[slot] += request.sampling.n
        return slot

    def release(self, request: Request, slot: int) -> None:
        self._sequences[slot] -= request.sampling.n

    def forget(self, slot: int) -> None:
        """The worker has lost its cache."""
        self._seen[slot].clear()

    def _cost(self, slot: int, blocks: list[int]) -> int:
        missing = sum(block not in self._seen[slot] for block in blocks)
        return BLOCK * missing + SEQUENCE_COST * self._sequences[slot]


def _prefixes(request: Request) -> list[int]:
    """A hash of each prefix of whole blocks. Adapters share no pages, so they share no hashes."""
    hashes, prefix = [], hash(request.adapter)
    for stop in range(BLOCK, len(request.prompt) + 1, BLOCK):
        prefix = hash((prefix, request.prompt[stop - BLOCK : stop]))
        hashes.append(prefix)
    return hashes
