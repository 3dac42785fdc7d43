"""The engine in a worker of `rowmill serve --role decoder`: its prompts are computed elsewhere."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from rowmill.cluster import wire
from rowmill.cluster.address import Address, parse_address
from rowmill.cluster.peer import Parcel, Peer
from rowmill.cluster.prefills import Prefills
from rowmill.engine.engine import Engine
from rowmill.engine.protocol import Stepper
from rowmill.engine.request import EngineStats, Event, Request, Result
from rowmill.engine.settings import EngineSettings
from rowmill.errors import PromptError, RowmillError
from rowmill.executors.loader import load_native

log = logging.getLogger(__name__)

MAX_AWAY = 64  # requests at Prompt engines, or back and waiting for room in the cache
MAX_AWAY_BYTES = 2**30  # of their pages, which wait in this process's memory; one always goes
IDLE_SECONDS = 0.01  # with nothing to decode, a step waits this long for pages
WARNING_SECONDS = 10.0


def decoder_loader(links: Sequence[str], secret: str | None) -> Callable[[EngineSettings], Stepper]:
    """A `WorkerSpec.load`. Each worker has its own links, so pages never cross its pipes."""
    addresses = list(dict.fromkeys(map(parse_address, links)))
    return partial(_load, addresses, wire.shared_secret(secret))


def _load(links: Sequence[Address], secret: str | None, settings: EngineSettings) -> Stepper:
    engine = load_native(settings)
    identity = wire.identify(engine, settings, "Decoder", 0)
    wire.reader(wire.Computed)  # built now, and not between two tokens of a stream
    return SplitEngine(engine, Prefills([Peer(address, identity, secret) for address in links]))


@dataclass(frozen=True)
class _Away:
    request: Request
    given_up: threading.Event
    parcel: Future[Parcel]


class SplitEngine:
    """A Stepper. A request is queued, then away, and then in the engine with its first tokens."""

    def __init__(self, engine: Engine, prefills: Prefills) -> None:
        self.description = engine.description
        self.context = engine.context
        self._engine = engine
        self._prefills = prefills
        self._threads = ThreadPoolExecutor(MAX_AWAY, "rowmill-prefill")
        self._queued: deque[Request] = deque()
        self._away: dict[int, _Away] = {}
        self._cached_tokens: dict[int, int] = {}  # by request: what its Prompt engine reused
        self._arrival = threading.Event()
        self._unsplit = 0
        self._warned = -math.inf

    @property
    def busy(self) -> bool:
        return self._engine.busy or bool(self._away or self._queued)

    @property
    def hungry(self) -> bool:
        return not self._queued

    def add(self, request: Request) -> None:
        room = min(self.context, self._engine.stats().total_pages * self._engine.backend.page_size)
        if 0 < len(request.prompt) < room:
            self._queued.append(request)
            self._send()
        else:  # the engine has the words for why not
            self._engine.add(request)

    def abort(self, request_id: int) -> None:
        self._queued = deque(request for request in self._queued if request.id != request_id)
        if away := self._away.pop(request_id, None):
            away.given_up.set()
        self._cached_tokens.pop(request_id, None)
        self._engine.abort(request_id)

    def step(self) -> list[Event]:
        if not self._engine.busy:
            self._arrival.wait(IDLE_SECONDS)
        self._arrival.clear()
        events: list[Event] = [*self._receive()]
        self._send()
        for event in self._engine.step():
            if isinstance(event, Result) and event.id in self._cached_tokens:
                event = replace(event, cached_prompt_tokens=self._cached_tokens.pop(event.id))
            events.append(event)
        return events

    def stats(self) -> EngineStats:
        stats = self._engine.stats()
        return replace(stats, waiting=stats.waiting + len(self._away) + len(self._queued))

    def reset(self) -> None:
        self._queued.clear()
        for request_id in list(self._away):
            self.abort(request_id)
        self._cached_tokens.clear()
        self._engine.reset()

    def close(self) -> None:
        self.reset()
        self._prefills.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.close()

    def _send(self) -> None:
        most_pages = MAX_AWAY_BYTES // self._engine.backend.page_bytes
        while self._queued and len(self._away) < MAX_AWAY:
            pages = sum(self._pages(away.request) for away in self._away.values())
            if self._away and pages + self._pages(self._queued[0]) > most_pages:
                return
            request, given_up = self._queued.popleft(), threading.Event()
            parcel = self._threads.submit(self._prefills.compute, request, given_up)
            parcel.add_done_callback(lambda _: self._arrival.set())
            self._away[request.id] = _Away(request, given_up, parcel)

    def _receive(self) -> list[Result]:
        """Start what has come back, and return the results that need no decoding.

        Pages that wait in the cache can be evicted, so they go in only when a step can take them.
        """
        stats, results = self._engine.stats(), []
        room = 0 if stats.waiting else stats.total_pages - stats.held_pages - stats.running
        for away in [away for away in self._away.values() if away.parcel.done()]:
            request = away.request
            try:
                parcel = away.parcel.result()
                if parcel.pages:
                    room -= self._pages(request) + request.sampling.n
                    if room < 0 and self._engine.busy:
                        continue
                if request.labels:
                    results.append(replace(parcel.computed.result, id=request.id))
                else:
                    self._go_on(request, parcel)
            except RowmillError as error:
                self._compute_here(request, str(error))
            del self._away[request.id]
        return results

    def _go_on(self, request: Request, parcel: Parcel) -> None:
        result = parcel.computed.result
        started = tuple(sample.logprobs[0] for sample in result.samples if sample.logprobs)
        if parcel.computed.request.prompt != request.prompt or len(started) != request.sampling.n:
            raise PromptError("A Prompt engine answered another request than it was asked.")
        if parcel.pages:
            self._engine.adopt(request.id, request.prompt, request.adapter, parcel.pages)
            self._engine.abort(request.id)  # a server keeps idle pages, and the request finds them
        self._engine.add(replace(request, started=started))
        self._cached_tokens[request.id] = result.cached_prompt_tokens

    def _compute_here(self, request: Request, reason: str) -> None:
        self._engine.add(request)
        self._unsplit += 1
        if time.monotonic() - self._warned > WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "This Decoder is computing a prompt itself (%d so far). %s", self._unsplit, reason
            )

    def _pages(self, request: Request) -> int:
        return -(-len(request.prompt) // self._engine.backend.page_size)
