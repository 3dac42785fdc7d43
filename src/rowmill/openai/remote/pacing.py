"""How many requests may be in flight, and when."""

import math

from rowmill.openai.remote.connection import HttpExchange


class Pacer:
    """Two limits, of which the lower holds.

    A server that says that it is busy halves the first, which then grows by one for each round of
    successes, as TCP's does. Any other failure takes one from the second, and a success gives half
    back: so stray failures cost little, and it falls once over a third of the requests fail.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._capacity = self._health = float(most)
        self._halved = self._paused_until = -math.inf

    def limit(self, now: float) -> int:
        return 0 if now < self._paused_until else int(min(self._capacity, self._health))

    def note(self, exchange: HttpExchange, sent: float, now: float) -> None:
        if exchange.retry_after is not None:
            self._paused_until = max(self._paused_until, now + exchange.retry_after)
        if exchange.fault is None:
            self._capacity = min(self._most, self._capacity + 1 / self._capacity)
            self._health = min(self._most, self._health + 0.5)
        elif exchange.fault in ("busy", "timeout"):
            if sent >= self._halved:  # those that were already in flight tell nothing new
                self._capacity, self._halved = max(1.0, self._capacity / 2), now
        elif exchange.fault != "rejected":
            self._health = max(1.0, self._health - 1)
