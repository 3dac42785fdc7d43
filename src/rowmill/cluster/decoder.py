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

from rowmill.cluster import signing, wire
from rowmill.cluster.address import Address, parse_address
from rowmill.cluster.peer import Peer, Prefilled
from rowmill.cluster.prefills import PrefillRouter
from rowmill.engine.engine import Engine
from rowmill.engine.protocol import Stepper
from rowmill.engine.request import EngineStats, Event, Request, Result
from rowmill.engine.settings import EngineSettings
from rowmill.errors import PromptError, RefusedError, RowmillError
from rowmill.executors.loader import load_native
from rowmill.tls import client_context

log = logging.getLogger(__name__)

MAX_REMOTE = 64  # requests at Prompt engines, or back and waiting for room in the cache
MAX_REMOTE_BYTES = 2**30  # of their pages in this process's memory; one request may exceed it
SHORT_TOKENS = 128  # such a prompt costs little to compute again, so it never waits here
IDLE_SECONDS = 0.01  # with nothing to decode, a step waits this long for pages
WARNING_SECONDS = 10.0


def decoder_loader(
    links: Sequence[str], secret: str | None, authority: str | None = None
) -> Callable[[EngineSettings], Stepper]:
    """A `WorkerSpec.load`. Each worker has its own links, so pages never cross its pipes."""
    if client_context(authority):  # which refuses a bad file now, before any model is loaded
        links = [link.removeprefix("https://") for link in links]
    elif any(link.startswith("https://") for link in links):
        raise RefusedError("A link by https needs --link-ca, the certificate to trust.")
    addresses = list(dict.fromkeys(map(parse_address, links)))
    return partial(_load, addresses, signing.shared_secret(secret), authority)


def _load(
    links: Sequence[Address], secret: str | None, authority: str | None, settings: EngineSettings
) -> Stepper:
    tls = client_context(authority)
    engine = load_native(settings, movable=True)
    identity = wire.identify(engine, settings, "Decoder", 0)
    wire.reader(wire.Computed)  # built now, and not between two tokens of a stream
    return SplitEngine(
        engine, PrefillRouter([Peer(address, identity, secret, tls=tls) for address in links])
    )


@dataclass(frozen=True)
class _RemotePrefill:
    request: Request
    cancelled: threading.Event
    prefilled: Future[Prefilled]


class SplitEngine:
    """A Stepper. A request is queued, then prefilled on a Prompt engine, then decoded here."""

    def __init__(self, engine: Engine, prefills: PrefillRouter) -> None:
        self.description = engine.description
        self.context = engine.context
        self.layers = engine.layers
        self._engine = engine
        self._prefills = prefills
        self._threads = ThreadPoolExecutor(MAX_REMOTE, "rowmill-prefill")
        self._queued: deque[Request] = deque()
        self._remote: dict[int, _RemotePrefill] = {}
        self._prefilled: dict[int, Result] = {}  # by request: what its Prompt engine reported
        self._arrival = threading.Event()
        self._computed_here = 0  # prompts that no Prompt engine took
        self._warned = -math.inf

    @property
    def busy(self) -> bool:
        return self._engine.busy or bool(self._remote or self._queued)

    @property
    def hungry(self) -> bool:
        return not self._queued

    def add(self, request: Request) -> None:
        room = min(self.context, self._engine.stats().total_pages * self._engine.backend.page_size)
        if 0 < len(request.prompt) < room:
            self._queued.append(request)
            self._send()
        else:  # the engine refuses it, with its usual error
            self._engine.add(request)

    def abort(self, request_id: int) -> None:
        self._queued = deque(request for request in self._queued if request.id != request_id)
        if remote := self._remote.pop(request_id, None):
            remote.cancelled.set()
        self._prefilled.pop(request_id, None)
        self._engine.abort(request_id)

    def step(self) -> list[Event]:
        if not self._engine.busy:
            self._arrival.wait(IDLE_SECONDS)
        self._arrival.clear()
        events: list[Event] = [*self._receive()]
        self._send()
        for event in self._engine.step():
            if isinstance(event, Result) and (first := self._prefilled.pop(event.id, None)):
                event = replace(
                    event,
                    cached_prompt_tokens=first.cached_prompt_tokens,
                    prompt_logprobs=first.prompt_logprobs,
                )
            events.append(event)
        return events

    def stats(self) -> EngineStats:
        stats = self._engine.stats()
        return replace(stats, waiting=stats.waiting + len(self._remote) + len(self._queued))

    def reset(self) -> None:
        self._queued.clear()
        for request_id in list(self._remote):
            self.abort(request_id)
        self._prefilled.clear()
        self._engine.reset()

    def close(self) -> None:
        self.reset()
        self._prefills.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.close()

    def _send(self) -> None:
        most_pages = MAX_REMOTE_BYTES // self._engine.backend.page_bytes
        while self._queued and len(self._remote) < MAX_REMOTE:
            pages = sum(self._pages(remote.request) for remote in self._remote.values())
            if self._remote and pages + self._pages(self._queued[0]) > most_pages:
                return
            request, cancelled = self._queued.popleft(), threading.Event()
            prefilled = self._threads.submit(self._prefills.compute, request, cancelled)
            prefilled.add_done_callback(lambda _: self._arrival.set())
            self._remote[request.id] = _RemotePrefill(request, cancelled, prefilled)

    def _receive(self) -> list[Result]:
        """Start what has come back, and return the results that need no decoding.

        Pages that wait in the cache can be evicted, so they go in only when a step can take them.
        """
        stats, results = self._engine.stats(), []
        room = 0 if stats.waiting else stats.total_pages - stats.held_pages - stats.running
        for remote in [remote for remote in self._remote.values() if remote.prefilled.done()]:
            request = remote.request
            try:
                prefilled = remote.prefilled.result()
                if prefilled.pages:
                    room -= self._pages(request) + request.sampling.n
                    if room < 0 and self._engine.busy and len(request.prompt) > SHORT_TOKENS:
                        continue
                if not request.generates or not request.sampling.max_new_tokens:
                    results.append(replace(prefilled.computed.result, id=request.id))
                else:
                    self._start_decoding(request, prefilled)
            except RowmillError as error:
                self._compute_here(request, str(error))
            del self._remote[request.id]
        return results

    def _start_decoding(self, request: Request, prefilled: Prefilled) -> None:
        result = prefilled.computed.result
        started = tuple(sample.logprobs[0] for sample in result.samples if sample.logprobs)
        if (
            prefilled.computed.request.prompt != request.prompt
            or len(started) != request.sampling.n
        ):
            raise PromptError("A Prompt engine answered another request than it was asked.")
        if prefilled.pages:
            self._engine.adopt(request.id, request.prompt, request.adapter, prefilled.pages)
            self._engine.abort(request.id)  # a server keeps idle pages, and the request finds them
        self._engine.add(replace(request, started=started, prompt_logprobs=None))
        self._prefilled[request.id] = result

    def _compute_here(self, request: Request, reason: str) -> None:
        self._engine.add(request)
        self._computed_here += 1
        if time.monotonic() - self._warned > WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "This Decoder is computing a prompt itself (%d so far). %s",
                self._computed_here,
                reason,
            )

    def _pages(self, request: Request) -> int:
        return -(-len(request.prompt) // self._engine.backend.page_size)
