"""The requests in flight, from either front: how many are let in, and what has come of each."""

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rowmill.engine.request import Delta, Request, Result
from rowmill.executors.executor import Failure
from rowmill.openai import ApiError
from rowmill.server.metrics import Metrics
from rowmill.server.options import MAX_SEQUENCES
from rowmill.server.service import Service

CLIENT_LEFT = 499  # nginx's status for it; it is only counted, since nobody is there to read it

# A write costs far more than a token, on cores that the engine wants. So a stream's tokens gather
# for a time that grows with the crowd: a few clients get each at once, and fifty get ten writes a
# second. The first token and the last never wait.
GATHER_SECONDS_AN_ORDER = 0.002
MOST_GATHER_SECONDS = 0.1

ClientKey = tuple[str, ...]  # an address, and a user there


def client_left() -> ApiError:
    return ApiError("The client left.", status=CLIENT_LEFT)


def unavailable(reason: str) -> ApiError:
    return ApiError(f"{reason} Try again shortly.", status=503, code="service_unavailable")


class Order:
    """What one client asked for: a request for each prompt. If one fails, the order has failed."""

    def __init__(
        self, ids: Sequence[int], metrics: Metrics, arrived: float, crowd: Callable[[], int]
    ) -> None:
        self.error: ApiError | None = None
        self._positions = {request_id: position for position, request_id in enumerate(ids)}
        self._metrics = metrics
        self._arrived = arrived
        self._crowd = crowd
        self._gather_until = 0.0
        self._heard = False
        self._deltas: list[tuple[int, Delta]] = []
        self._results: dict[int, Result] = {}
        self._news = asyncio.Event()
        self._ended = asyncio.Event()

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    def hear(self, event: Delta | Result | Failure) -> None:
        if isinstance(event, Delta):
            self._note_first_token(0.0)
            self._deltas.append((self._positions[event.id], event))
            if (now := time.perf_counter()) >= self._gather_until:
                self._news.set()
                gather = min(MOST_GATHER_SECONDS, GATHER_SECONDS_AN_ORDER * (self._crowd() - 1))
                self._gather_until = now + gather
        elif isinstance(event, Failure):
            self.fail(
                unavailable(f"The worker for this request was lost: {event.reason.rstrip('.')}.")
            )
        elif event.error is not None:
            self.fail(ApiError(event.error))
        else:
            self._note_first_token(event.decode_seconds)
            self._results[event.id] = event
            if len(self._results) == len(self._positions):
                self._metrics.request_seconds.observe(time.perf_counter() - self._arrived)
                self._end()

    def fail(self, error: ApiError) -> None:
        if not self.done:
            self.error = error
            self._end()

    async def news(self) -> None:
        """Wait until there are deltas to take, or the order is done."""
        await self._news.wait()

    async def end(self) -> None:
        await self._ended.wait()

    def take_deltas(self, most: int | None = None) -> list[tuple[int, Delta]]:
        """The oldest that have not been taken, each with its prompt's position."""
        deltas = self._deltas[:most]
        del self._deltas[:most]
        if not (self._deltas or self.done):
            self._news.clear()
        return deltas

    def results(self) -> list[Result]:
        """One for each prompt, once it is done. Raises ApiError if it failed."""
        if self.error is not None:
            raise self.error
        return [self._results[request_id] for request_id in self._positions]

    def _end(self) -> None:
        self._ended.set()
        self._news.set()

    def _note_first_token(self, seconds_ago: float) -> None:
        if not self._heard:
            self._heard = True
            waited = time.perf_counter() - seconds_ago - self._arrived
            self._metrics.first_token_seconds.observe(max(0.0, waited))


class Orders:
    """Lets in up to `limit` sequences at a time, running or waiting.

    An eighth as many again are kept for clients that have few, so that none shuts out the rest.
    """

    def __init__(self, service: Service, metrics: Metrics, limit: int) -> None:
        self._service = service
        self._metrics = metrics
        self._limit = limit
        self._open: set[Order] = set()
        self._sequences = 0
        self._held: Counter[ClientKey | None] = Counter()  # sequences
        self._refusal: str | None = None
        metrics.in_flight.set_function(lambda: self._sequences)

    def check_room(self, sequences: int = 1, client: ClientKey | None = None) -> None:
        """A client that is not yet known counts as having none."""
        if sequences > (most := min(self._limit, MAX_SEQUENCES)):
            raise ApiError(
                f"The request needs {sequences:,} sequences (its prompts times n), and the limit "
                f"is {most:,}. Split it up.",
                param="n",
                code="invalid_value",
            )
        if self._refusal is not None:
            raise unavailable(self._refusal)
        reserve = self._limit // 8
        room = self._limit + (reserve if self._held[client] + sequences <= reserve else 0)
        if self._sequences + sequences > room:
            raise ApiError(
                f"The server is full: it has {self._sequences:,} sequences running or waiting, "
                f"and --max-queue is {self._limit:,}. Try again shortly.",
                status=429,
                code="queue_full",
            )

    @contextmanager
    def place(
        self, requests: Sequence[Request], arrived: float, client: ClientKey = ()
    ) -> Iterator[Order]:
        """Leaving the block cancels whatever is still in flight.

        Orders with an equal `client` have one share of the workers between them.
        """
        number = zlib.crc32(ascii(client).encode())
        requests = [replace(request, client=number) for request in requests]
        sequences = sum(map(_sequences, requests))
        self.check_room(sequences, client)
        ids = [request.id for request in requests]
        order = Order(ids, self._metrics, arrived, self._open.__len__)
        self._open.add(order)
        self._sequences += sequences
        self._held[client] += sequences
        try:
            self._service.submit(requests, order.hear)
            yield order
        finally:
            self._sequences -= sequences
            self._held[client] -= sequences
            if not self._held[client]:
                del self._held[client]
            self._open.remove(order)
            self._service.cancel(ids)

    def shut(self, reason: str) -> None:
        """Fail every order, now and from now on."""
        self._refusal = reason
        for order in self._open:
            order.fail(unavailable(reason))


def _sequences(request: Request) -> int:
    if not request.labels:
        return request.sampling.n
    return max(1, sum(len(label) > 1 for label in request.labels))
