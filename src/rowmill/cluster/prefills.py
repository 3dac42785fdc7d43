"""A serving Decoder's Prompt engines: which are up, and which gets the next prompt."""

import logging
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from rowmill.cluster.peer import Peer, Prefilled
from rowmill.cluster.wire import DeclinedError, LinkError, MismatchError
from rowmill.engine.request import Request
from rowmill.errors import RefusedError, RowmillError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
AFFINITY_TOKENS = 64  # prompts that agree this far go to the same engine, if it is no busier


@dataclass(eq=False)
class _PeerState:
    peer: Peer
    problem: str | None = None  # None while it is up
    tokens: int = 0  # of the prompts that it is computing for us


class PrefillRouter:
    """Safe in any thread. Making one refuses a peer that answers and does not match."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        self._links = [_PeerState(peer) for peer in peers]
        self._lock = threading.Lock()
        self._closed = threading.Event()
        with ThreadPoolExecutor(len(peers)) as threads:
            list(threads.map(self._connect, self._links))
        for link in self._links:
            threading.Thread(target=self._reconnect, args=(link,), daemon=True).start()

    def compute(self, request: Request, cancelled: threading.Event) -> Prefilled:
        """Try each engine that is up. Raises DeclinedError, with the last reason, if all fail."""
        sampling = request.sampling
        # The first tokens come back as logprobs.
        logprobs = (sampling.logprobs or 0) if sampling.max_new_tokens else sampling.logprobs
        request = replace(
            request,
            sampling=replace(sampling, stop=(), logprobs=logprobs),
            hold=request.generates and sampling.max_new_tokens > 1,
        )
        untried, reason = list(self._links), "No Prompt engine is up."
        while not cancelled.is_set() and (link := self._take(untried, request.prompt)):
            try:
                return _fetch(link.peer, request, cancelled)
            except LinkError as error:
                self._mark_down(link, error)
            except DeclinedError as error:
                reason = str(error)
            finally:
                with self._lock:
                    link.tokens -= len(request.prompt)
        raise DeclinedError(reason)

    def close(self) -> None:
        self._closed.set()

    def _take(self, untried: list[_PeerState], prompt: tuple[int, ...]) -> _PeerState | None:
        with self._lock:
            if not (up := [link for link in untried if link.problem is None]):
                return None
            first = hash(prompt[:AFFINITY_TOKENS]) % len(up)
            link = min(up[first:] + up[:first], key=lambda link: link.tokens)
            link.tokens += len(prompt)
            untried.remove(link)
            return link

    def _connect(self, link: _PeerState) -> None:
        try:
            link.peer.link("Prompt")
        except MismatchError as error:
            raise RefusedError(str(error)) from error
        except RowmillError as error:
            self._mark_down(link, error)
        else:
            log.info("Linked to the Prompt engine at %s.", link.peer.address)

    def _reconnect(self, link: _PeerState) -> None:
        while not self._closed.wait(RETRY_SECONDS):
            if link.problem is None:
                continue
            try:
                link.peer.link("Prompt")
            except MismatchError as error:
                if link.problem != str(error):
                    link.problem = str(error)
                    log.warning("%s It stays unused.", error)
            except RowmillError:
                continue
            else:
                link.problem = None
                log.info("Linked to the Prompt engine at %s.", link.peer.address)

    def _mark_down(self, link: _PeerState, error: RowmillError) -> None:
        with self._lock:
            was_up, link.problem = link.problem is None, str(error)
        if was_up:
            log.warning("%s Going on without it until it answers.", error)


def _fetch(peer: Peer, request: Request, cancelled: threading.Event) -> Prefilled:
    key = secrets.randbits(64)
    peer.start(key, request)
    try:
        return peer.pull(key, len(request.prompt), cancelled)
    finally:  # on a thread, so that decoding does not wait for a peer that has gone silent
        threading.Thread(target=peer.release, args=(key,), daemon=True).start()
