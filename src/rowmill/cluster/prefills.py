"""A serving Decoder's Prompt engines: which are up, and which gets the next prompt."""

import logging
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from rowmill.cluster.peer import Parcel, Peer
from rowmill.cluster.wire import DeclinedError, LinkError, MismatchError
from rowmill.engine.request import Request
from rowmill.errors import RefusedError, RowmillError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
AFFINITY_TOKENS = 64  # prompts that agree this far go to the same engine, if it is no busier


@dataclass(eq=False)
class _Link:
    peer: Peer
    problem: str | None = None  # None while it is up
    tokens: int = 0  # of the prompts that it is computing for us


class Prefills:
    """Safe in any thread. Making one refuses a peer that answers and does not match."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        self._links = [_Link(peer) for peer in peers]
        self._lock = threading.Lock()
        self._closed = threading.Event()
        with ThreadPoolExecutor(len(peers)) as threads:
            list(threads.map(self._greet, self._links))
        for link in self._links:
            threading.Thread(target=self._watch, args=(link,), daemon=True).start()

    def compute(self, request: Request, given_up: threading.Event) -> Parcel:
        """Try each engine that is up. Raises DeclinedError, with the last reason, if all fail."""
        sampling = request.sampling
        request = replace(
            request,
            sampling=replace(sampling, stop=(), logprobs=sampling.logprobs or 0),
            hold=not request.labels and sampling.max_new_tokens > 1,
        )
        untried, reason = list(self._links), "No Prompt engine is up."
        while not given_up.is_set() and (link := self._take(untried, request.prompt)):
            try:
                return _fetch(link.peer, request, given_up)
            except LinkError as error:
                self._lose(link, error)
            except DeclinedError as error:
                reason = str(error)
            finally:
                with self._lock:
                    link.tokens -= len(request.prompt)
        raise DeclinedError(reason)

    def close(self) -> None:
        self._closed.set()

    def _take(self, untried: list[_Link], prompt: tuple[int, ...]) -> _Link | None:
        with self._lock:
            if not (up := [link for link in untried if link.problem is None]):
                return None
            first = hash(prompt[:AFFINITY_TOKENS]) % len(up)
            link = min(up[first:] + up[:first], key=lambda link: link.tokens)
            link.tokens += len(prompt)
            untried.remove(link)
            return link

    def _greet(self, link: _Link) -> None:
        try:
            link.peer.link("Prompt")
        except MismatchError as error:
            raise RefusedError(str(error)) from error
        except RowmillError as error:
            self._lose(link, error)
        else:
            log.info("Linked to the Prompt engine at %s.", link.peer.address)

    def _watch(self, link: _Link) -> None:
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

    def _lose(self, link: _Link, error: RowmillError) -> None:
        with self._lock:
            was_up, link.problem = link.problem is None, str(error)
        if was_up:
            log.warning("%s Going on without it until it answers.", error)


def _fetch(peer: Peer, request: Request, given_up: threading.Event) -> Parcel:
    key = secrets.randbits(64)
    peer.start(key, request)
    try:
        return peer.pull(key, len(request.prompt), given_up)
    finally:  # no token need wait for this, least of all when the peer has gone silent
        threading.Thread(target=peer.release, args=(key,), daemon=True).start()
