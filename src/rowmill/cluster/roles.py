"""What one `predict` does on a Prompt engine, and on a Decoder."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rowmill.cluster.driver import Driver, Ticket
from rowmill.cluster.futures import awaited
from rowmill.cluster.peer import Peer
from rowmill.cluster.store import PromptStore
from rowmill.cluster.values import LLMReq
from rowmill.engine.request import Request, Result, Sampling
from rowmill.errors import PromptError

Calls = Mapping[LLMReq, tuple[int, ...]]  # each request of a batch, and the tokens that it is given


def one_token(req: LLMReq, tokens: tuple[int, ...], sampling: Sampling) -> Request:
    """Asks for the token that one uninterrupted request would have drawn after `tokens`."""
    drawn = len(tokens) - req.prompt_length
    once = replace(sampling, max_new_tokens=1, min_new_tokens=int(drawn < sampling.min_new_tokens))
    return Request(req.req_id, tokens, once, row=req.req_id, hold=True, drawn=drawn)


def _results(calls: Calls, tickets: Sequence[Ticket]) -> list[Result]:
    results = [awaited(ticket.result) for ticket in tickets]
    for req, result in zip(calls, results, strict=True):
        if result.error is not None:
            raise PromptError(f"Request {req.req_id} failed: {result.error}")
    return results


class PromptRole:
    """A batch succeeds or fails as one: after a failure, none of its prompts is held."""

    def __init__(self, store: PromptStore, sampling: Sampling, cluster_id: int) -> None:
        self._store = store
        self._sampling = sampling
        self._cluster_id = cluster_id

    @property
    def computed_prompt_tokens(self) -> int:
        return sum(driver.stats.computed_prompt_tokens for driver in self._store.drivers)

    @property
    def moved_bytes(self) -> int:
        return self._store.sent_bytes

    def predict(self, calls: Calls) -> list[int]:
        for req, tokens in calls.items():
            if req.prompt_cluster_id != self._cluster_id:
                raise PromptError(
                    f"Request {req.req_id} has the prompt_cluster_id {req.prompt_cluster_id}, and "
                    f"this Prompt engine is cluster {self._cluster_id}."
                )
            if len(tokens) != req.prompt_length:
                raise PromptError(
                    f"Request {req.req_id} has the prompt_length {req.prompt_length}, and was "
                    f"given {len(tokens)} tokens. Give its prompt, without padding."
                )
        tickets = self._store.start([one_token(*call, self._sampling) for call in calls.items()])
        try:
            return [result.samples[0].token_ids[0] for result in _results(calls, tickets)]
        except BaseException:
            for req in calls:
                self.complete(req)
            raise

    def complete(self, req: LLMReq) -> None:
        if req.prompt_cluster_id == self._cluster_id:
            self._store.release(req.req_id)


@dataclass(frozen=True)
class _Cached:
    req: LLMReq  # as it was pulled, with its true length
    tokens: tuple[int, ...]
    hold: int  # the engine's id for the hold on their pages


class DecoderRole:
    """A batch succeeds or fails as one: after a failure, the same call can be made again."""

    def __init__(self, driver: Driver, sampling: Sampling, peers: Mapping[int, Peer]) -> None:
        self.computed_prompt_tokens = 0
        self.moved_bytes = 0
        self._driver = driver
        self._sampling = sampling
        self._peers = peers
        self._cached: dict[LLMReq, _Cached] = {}
        self._running: dict[LLMReq, threading.Event] = {}  # set once the request is completed
        self._lock = threading.Lock()

    def predict(self, calls: Calls) -> list[int]:
        self._claim(calls)
        try:
            return self._advance(calls)
        finally:
            with self._lock:
                for req in calls:
                    if self._running.pop(req).is_set():
                        self._forget(req)

    def complete(self, req: LLMReq) -> None:
        with self._lock:
            if req in self._running:
                self._running[req].set()
            else:
                self._forget(req)

    def _claim(self, calls: Calls) -> None:
        with self._lock:
            for req, tokens in calls.items():
                if len(tokens) != 1:
                    raise PromptError(
                        f"Request {req.req_id} was given {len(tokens)} tokens. A Decoder takes "
                        "one: the token that the request's last call returned."
                    )
                if req in self._running:
                    raise PromptError(f"Request {req.req_id} is in another call. Wait for that.")
            self._running |= {req: threading.Event() for req in calls}

    def _advance(self, calls: Calls) -> list[int]:
        for req in calls:
            if req not in self._cached:
                self._pull(req)
        before = [self._cached[req] for req in calls]
        requests = [one_token(c.req, c.tokens + calls[c.req], self._sampling) for c in before]
        tickets = self._driver.start(requests)
        try:
            results = _results(calls, tickets)
        except BaseException:
            for ticket in tickets:
                self._driver.release(ticket.id)
            raise
        with self._lock:
            for old, request, result in zip(before, requests, results, strict=True):
                self._forget(old.req)
                self._cached[old.req] = _Cached(old.req, request.prompt, result.id)
                self.computed_prompt_tokens += max(0, result.computed_prompt_tokens - request.drawn)
        return [result.samples[0].token_ids[0] for result in results]

    def _pull(self, req: LLMReq) -> None:
        if (peer := self._peers.get(req.prompt_cluster_id)) is None:
            raise PromptError(
                f"Request {req.req_id} is on the Prompt engine {req.prompt_cluster_id}, which is "
                "not linked. Call link_clusters first."
            )
        if req.prompt_length > self._driver.engine.context:
            raise PromptError(f"Request {req.req_id} has a prompt_length over the model's context.")
        prefilled = peer.pull(req.req_id, req.prompt_length, self._running[req])
        prompt = prefilled.computed.request.prompt
        hold = self._driver.adopt(prompt, prefilled.computed.request.adapter, prefilled.pages)
        with self._lock:
            self._cached[req] = _Cached(req, prompt, hold)
            self.moved_bytes += len(prefilled.pages)
        peer.release(req.req_id)

    def _forget(self, req: LLMReq) -> None:
        if cached := self._cached.pop(req, None):
            self._driver.release(cached.hold)
