"""An endpoint in place of an engine: requests become HTTP calls, and replies become results."""

import json
import logging
import math
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rowmill.engine.request import EngineStats, Event, Request, Result, Sample
from rowmill.executors.executor import Events
from rowmill.executors.local import LocalExecutor
from rowmill.openai.client import printable
from rowmill.openai.remote.connection import HttpExchange, HttpSender
from rowmill.openai.remote.dialect import USUAL_CONTEXT, ServerDialect
from rowmill.openai.remote.dispatch import Dispatcher, HttpCall
from rowmill.openai.remote.labels import label_probabilities, written_label
from rowmill.openai.remote.shapes import Counted, Written
from rowmill.openai.remote.view import Forwarded, RemoteView, text_of
from rowmill.options import Options

log = logging.getLogger(__name__)

GROUP_TEXTS = 32  # to embed in one call
GROUP_CHARACTERS = 100_000


@dataclass(frozen=True)
class _InFlight:
    requests: Sequence[Request]  # several only to embed
    calls: Sequence[HttpCall]  # several only for samples


class RemoteEngine:
    """A Stepper, once it is connected."""

    description = "endpoint"
    context = USUAL_CONTEXT
    layers = 0

    def __init__(self, options: Options, labelled: bool) -> None:
        self._options, self._labelled = options, labelled
        connection = HttpSender(options.url or "", options.api_key, options.timeout)
        self._dispatcher = Dispatcher(connection, options.concurrency)
        self._open: dict[int, Request] = {}
        self._asked: dict[HttpCall, _InFlight] = {}
        self._to_embed: list[Request] = []
        self._warned = False

    def connect(self) -> None:
        self._dialect = dialect = ServerDialect(self._dispatcher, self._options, self._labelled)
        self.description, self.context = dialect.description, dialect.context

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def hungry(self) -> bool:
        return self._dispatcher.hungry

    def add(self, request: Request) -> None:
        """The first of its kind waits for a probe, and raises RefusedError if that is refused."""
        self._open[request.id] = request
        if isinstance(request, Forwarded):
            self._ask([request], [self._dialect.forwarding(request.path, json.loads(request.body))])
        elif request.pooling is None:
            self._ask([request], self._dialect.calls(request))
        else:
            self._to_embed.append(request)
            size = sum(len(each.prompt) for each in self._to_embed)
            if len(self._to_embed) == GROUP_TEXTS or size >= GROUP_CHARACTERS:
                self._send_texts()

    def abort(self, request_id: int) -> None:
        self._open.pop(request_id, None)

    def step(self) -> list[Event]:
        self._send_texts()
        results: list[Result] = []
        for call in self._dispatcher.poll():
            asked = self._asked.pop(call)
            if not any(other in self._asked for other in asked.calls):
                results += self._results(asked)
        return [result for result in results if self._open.pop(result.id, None)]

    def reset(self) -> None:
        for held in (self._open, self._asked, self._to_embed, self._dispatcher):
            held.clear()

    def stats(self) -> EngineStats:
        return EngineStats(running=len(self._open))

    def close(self) -> None:
        if repeats := self._dispatcher.repeats:
            log.info("Requests that failed and were sent again: %s.", f"{repeats:,}")
        self._dispatcher.repeats = 0
        self._dispatcher.close()

    def _ask(self, requests: Sequence[Request], calls: Sequence[HttpCall]) -> None:
        self._asked |= dict.fromkeys(calls, _InFlight(requests, calls))
        for call in calls:
            self._dispatcher.submit(call)

    def _send_texts(self) -> None:
        requests, self._to_embed = self._to_embed, []
        if requests:
            self._embed(requests)

    def _embed(self, requests: Sequence[Request]) -> None:
        self._ask(requests, [self._dialect.embedding([text_of(r.prompt) for r in requests])])

    def _results(self, asked: _InFlight) -> list[Result]:
        request, calls = asked.requests[0], asked.calls
        result = _counted(request.id, [call.reply for call in calls if call.reply is not None])
        if request.pooling is not None:
            return self._embeddings(asked, result)
        if isinstance(request, Forwarded) and _has_response(exchange := calls[0].exchange):
            text = json.dumps([exchange.status, exchange.body, exchange.reason])
            return [replace(result, samples=(Sample(text, (), 0.0, "stop"),))]
        for call in calls:
            if call.reply is None:
                return [replace(result, error=_given_up(call))]
            if refusal := call.reply.choices[0].refusal:
                return [replace(result, error=f"The endpoint declined: {printable(refusal)}")]
        written = [call.reply.choices[0] for call in calls]
        if request.labels:
            return [self._labelled_result(request, written[0], result)]
        return [replace(result, samples=tuple(map(self._sample, written)))]

    def _embeddings(self, asked: _InFlight, counted: Result) -> list[Result]:
        requests, [call] = asked.requests, asked.calls
        if call.reply is not None and len(call.reply.data) == len(requests):
            vectors = (each.embedding for each in sorted(call.reply.data, key=lambda v: v.index))
            shares = [counted, *(Result(request.id, 0) for request in requests[1:])]
            return [
                replace(share, states=struct.pack(f"<{len(vector)}f", *vector))
                for share, vector in zip(shares, vectors, strict=True)
            ]
        if len(requests) == 1:
            error = "The endpoint gave several embeddings." if call.reply else _given_up(call)
            return [replace(counted, error=error)]
        for request in requests:  # so that one bad text costs the others nothing
            self._embed([request])
        return []

    def _sample(self, written: Written) -> Sample:
        thoughts, text = written.parts(self._dialect.thinking is not None)
        scores = [token.logprob for token in written.tokens if token.logprob is not None]
        # An empty output has no tokens to score. Otherwise no scores means that none were given.
        unknown: Any = 0.0 if written.logprobs and not text else None
        logprob = fmean(scores) if scores else unknown
        cut = written.finish_reason == "length"
        return Sample(text, (), logprob, "length" if cut else "stop", thoughts=thoughts)

    def _labelled_result(self, request: Request, written: Written, result: Result) -> Result:
        labels, text = [text_of(label) for label in request.labels], written.parts(True)[1]
        expected = self._dialect.has_probabilities
        if expected and (probs := label_probabilities(written.tokens, labels)):
            scores = tuple(map(math.log, probs))
            return replace(result, label_probs=tuple(probs), label_scores=scores)
        if (chosen := written_label(text, labels)) is None:
            return replace(result, error=f"The model wrote {text[:80]!r}, which is not a label.")
        if expected and not self._warned:
            self._warned = True
            log.warning("Some replies lack log-probabilities, so their probabilities are null.")
        return replace(result, chosen_label=chosen)


def _has_response(exchange: HttpExchange) -> bool:
    return exchange.status is not None and (exchange.fault is None or exchange.status >= 400)


def _counted(request_id: int, replies: Sequence[Counted]) -> Result:
    counts = [reply.usage for reply in replies if reply.usage]
    details = [each.prompt_tokens_details for each in counts if each.prompt_tokens_details]
    prompt = sum(each.prompt_tokens or 0 for each in counts)
    cached = sum(each.cached_tokens or 0 for each in details)
    output = sum(each.completion_tokens or 0 for each in counts)
    return Result(request_id, prompt, prompt - cached, cached, unlisted_output_tokens=output)


def _given_up(call: HttpCall) -> str:
    if call.exchange.fault == "rejected":
        return f"The endpoint rejected it: {call.exchange.reason}."
    return f"The endpoint failed on it {call.failures} times: {call.exchange.reason}."


class RemoteExecutor(LocalExecutor):
    """It sends nothing until the first call for events, so that a job can check its input first."""

    engine: RemoteEngine

    def __init__(self, options: Options, labels: Sequence[str] = ()) -> None:
        engine = RemoteEngine(options, bool(labels) or options.task is not None)
        super().__init__(engine, "endpoint", RemoteView())
        [status] = self.workers
        self.started, status.state, status.backend = None, "loading", None

    def events(self) -> Events:
        if self.started is None:
            began, [status] = time.perf_counter(), self.workers
            self.engine.connect()
            self.context, self.started = self.engine.context, time.perf_counter()
            status.state, status.backend = "ready", self.engine.description
            status.load_seconds = self.started - began
        return super().events()
