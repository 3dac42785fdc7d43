"""The requests in flight, from either front: how many are let in, and what has come of each."""

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from rowmill.engine.request import Delta, Request, Result
from rowmill.executors.executor import Failure
from rowmill.openai import ApiError
from rowmill.server.metrics import Metrics
from rowmill.server.options import MAX_SEQUENCES
from rowmill.server.service import Service

CLIENT_LEFT = 499  # nginx's status for it; it is only counted, since nobody is there to read it

# A write costs far more than a token, on cores that the engine wants. So a stream's tokens gather
# for a time that grows with the load: a few clients get each at once, and fifty get ten writes a
# second. The first token and the last never wait.
GATHER_SECONDS_A_GROUP = 0.002
MOST_GATHER_SECONDS = 0.1


class ClientKey(NamedTuple):
    """The requests of one client have one share of the workers between them."""

    host: str
    user: str = ""  # a body's `user`


def client_left() -> ApiError:
    return ApiError("The client left.", status=CLIENT_LEFT)


def unavailable(reason: str) -> ApiError:
    return ApiError(f"{reason} Try again shortly.", status=503, code="service_unavailable")


class RequestGroup:
    """The engine's requests for one call, one for each prompt. If one fails, they all have."""

    def __init__(
        self, ids: Sequence[int], metrics: Metrics, arrived: float, open_groups: Callable[[], int]
    ) -> None:
        self.error: ApiError | None = None
        self._positions = {request_id: position for position, request_id in enumerate(ids)}
        self._metrics = metrics
        self._arrived = arrived  # `time.perf_counter()` at the call's last byte
        self._open_groups = open_groups
        self._gather_until = 0.0
        self._had_first_token = False
        self._deltas: list[tuple[int, Delta]] = []
        self._results: dict[int, Result] = {}
        self._wake = asyncio.Event()
        self._ended = asyncio.Event()

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    def on_event(self, event: Delta | Result | Failure) -> None:
        if isinstance(event, Delta):
            self._note_first_token(0.0)
            self._deltas.append((self._positions[event.id], event))
            if (now := time.perf_counter()) >= self._gather_until:
                self._wake.set()
                others = self._open_groups() - 1
                self._gather_until = now + min(MOST_GATHER_SECONDS, GATHER_SECONDS_A_GROUP * others)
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

    async def wait_for_deltas(self) -> None:
        """Wait until there are deltas to take, or the group is done."""
        await self._wake.wait()

    async def wait_until_done(self) -> None:
        await self._ended.wait()

    def take_deltas(self, most: int | None = None) -> list[tuple[int, Delta]]:
        """The oldest that have not been taken, each with its prompt's position."""
        deltas = self._deltas[:most]
        del self._deltas[:most]
        if not (self._deltas or self.done):
            self._wake.clear()
        return deltas

    def results(self) -> list[Result]:
        """One for each prompt, once it is done. Raises ApiError if it failed."""
        if self.error is not None:
            raise self.error
        return [self._results[request_id] for request_id in self._positions]

    def _end(self) -> None:
        self._ended.set()
        self._wake.set()

    def _note_first_token(self, seconds_ago: float) -> None:
        if not self._had_first_token:
            self._had_first_token = True
            waited = time.perf_counter() - seconds_ago - self._arrived
            self._metrics.first_token_seconds.observe(max(0.0, waited))


class Admission:
    """Lets in up to `limit` sequences at a time, running or waiting.

    An eighth as many again are kept for clients that have few, so that none shuts out the rest.
    """

    def __init__(self, service: Service, metrics: Metrics, limit: int) -> None:
        self._service = service
        self._metrics = metrics
        self._limit = limit
        self._open: set[RequestGroup] = set()
        self._sequences = 0
        self._held: Counter[ClientKey | None] = Counter()  # sequences
        self._refusal: str | None = None
        metrics.in_flight.set_function(lambda: self._sequences)

    def check_room(self, sequences: int = 1, client: ClientKey | None = None) -> None:
        """A client that is not yet known counts as having none."""
        if sequences > (most := min(self._limit, MAX_SEQUENCES)):
            raise ApiError(
                f"The request needs {sequences:,} sequences (its prompts times n, or times their "
                f"labels of several tokens), and the limit is {most:,}. Split it up.",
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
    def admit(
        self, requests: Sequence[Request], arrived: float, client: ClientKey
    ) -> Iterator[RequestGroup]:
        """Submits them, or raises ApiError. Leaving the block cancels any still in flight."""
        number = zlib.crc32(ascii(client).encode())
        requests = [replace(request, client=number) for request in requests]
        sequences = sum(map(_sequences, requests))
        self.check_room(sequences, client)
        ids = [request.id for request in requests]
        group = RequestGroup(ids, self._metrics, arrived, self._open.__len__)
        self._open.add(group)
        self._sequences += sequences
        self._held[client] += sequences
        try:
            self._service.submit(requests, group.on_event)
            yield group
        finally:
            self._sequences -= sequences
            self._held[client] -= sequences
            if not self._held[client]:
                del self._held[client]
            self._open.remove(group)
            self._service.cancel(ids)

    def shut(self, reason: str) -> None:
        """Fail every group, now and from now on."""
        self._refusal = reason
        for group in self._open:
            group.fail(unavailable(reason))


def _sequences(request: Request) -> int:
    """Labels of one token are all scored in the prompt's own pass."""
    if not request.labels:
        return request.sampling.n
    return max(1, sum(len(label) > 1 for label in request.labels))
