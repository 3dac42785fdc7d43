"""One replica of a model, advanced a step at a time: plan, run, commit."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rowmill.backends.protocol import Backend, Shape
from rowmill.backends.step import Answer, Query
from rowmill.engine import budget
from rowmill.engine.allotment import allot
from rowmill.engine.batch import lay_out
from rowmill.engine.group import Branch
from rowmill.engine.holds import Holds
from rowmill.engine.intake import Intake
from rowmill.engine.request import EngineStats, Event, Request
from rowmill.engine.scheduler import Plan
from rowmill.engine.settings import EngineSettings
from rowmill.engine.table import RequestTable
from rowmill.errors import DeviceMemoryError, PromptError
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

IMMOVABLE = "This engine's pages do not hold a whole prompt, so they cannot move."


@dataclass(frozen=True)
class Flight:
    """A step that the backend has started."""

    plan: Plan[Branch]
    askers: list[Branch]  # one for each answer
    wait: Callable[[], list[Answer]]


class Engine:
    """A Stepper over a loaded backend. `adapters` names the backend's, after the base model.

    `movable` asks that any prompt's pages can go to another engine, so none is freed early.
    """

    def __init__(
        self,
        backend: Backend,
        shape: Shape,
        *,
        end_tokens: Iterable[int],
        settings: EngineSettings,
        tokenizer: Tokenizer | None = None,
        adapters: Sequence[str] = (),
        fingerprint: str = "",
        movable: bool = False,
    ) -> None:
        self.backend = backend
        self.shape = shape
        self.tokenizer = tokenizer
        self.description = backend.description
        self.context = shape.context
        self.layers = shape.layers
        self.fingerprint = fingerprint  # engines with the same one can exchange pages
        self._intake = Intake(shape, end_tokens, tokenizer, adapters)
        largest = budget.step_budget(settings)
        self._allotment = allot(backend, shape, settings.cache_memory, largest, movable=movable)
        self._budget = self._allotment.fit(
            budget.with_idle_pages(settings, self._allotment.pages, backend.page_bytes)
        )
        self._backoff = budget.Backoff(self._budget.step_tokens)
        self._movable = shape.causal and not (
            self._allotment.states or self._allotment.windowed_pages
        )
        if self._budget.serving:
            self._intake.warm_up()
        self._counts: Counter[str] = Counter()
        self._prefill_seconds = self._decode_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        """Forget every request and page, whatever state an interrupted call left them in."""
        self._scheduler = self._allotment.scheduler(
            self.shape, self.backend.page_size, self._budget
        )
        self._holds = Holds(self._scheduler, self.backend)
        self._requests = RequestTable(
            self._intake,
            self._scheduler,
            self._counts,
            serving=self._budget.serving,
            hold=self._holds.keep,
        )
        self._ahead: Flight | None = None

    @property
    def busy(self) -> bool:
        return self._requests.busy

    @property
    def hungry(self) -> bool:
        # One more than a step can admit: with nobody left waiting, a job frees its shared prefix.
        return len(self._scheduler.waiting) <= self._scheduler.budget.sequences

    def add(self, request: Request) -> None:
        if request.id in self._holds:
            raise ValueError(f"request {request.id} is already in the engine")
        self._requests.add(request, IMMOVABLE if request.hold and not self._movable else None)

    def abort(self, request_id: int) -> None:
        self._requests.abort(request_id)
        self._holds.release(request_id)
        self._scheduler.tidy()

    def step(self) -> list[Event]:
        return self._requests.step(self._advance)

    def export(self, request_id: int) -> bytes:
        """The pages of a prompt that is on hold."""
        return self._holds.export(request_id)

    def adopt(
        self, request_id: int, prompt: Sequence[int], adapter: str | None, data: bytes
    ) -> None:
        """Hold another engine's pages for `prompt`, until `abort`. Raises PromptError."""
        if request_id in self._requests or request_id in self._holds:
            raise ValueError(f"request {request_id} is already in the engine")
        if not self._movable:
            raise PromptError(IMMOVABLE)
        self._intake.check_prompt(prompt)
        self._holds.adopt(request_id, list(prompt), self._intake.adapter_index(adapter), data)

    def clear_cache(self) -> None:
        self._scheduler.tree.clear()

    def stats(self) -> EngineStats:
        scheduler, tree = self._scheduler, self._scheduler.tree
        return EngineStats(
            waiting=len(scheduler.waiting) + len(self._requests.compiling),
            running=len(scheduler.running),
            held_pages=tree.held_pages,
            idle_pages=tree.idle_pages,
            total_pages=tree.total_pages,
            preemptions=scheduler.preemptions,
            prefill_seconds=self._prefill_seconds,
            decode_seconds=self._decode_seconds,
            **self._counts,
        )

    def close(self) -> None:
        self.reset()
        self.backend.close()

    def _advance(self) -> None:
        started = time.perf_counter()
        flight, self._ahead = self._ahead, None
        plan = flight.plan if flight else self._plan()
        if not plan.chunks:
            return
        try:
            flight = flight or self._start(plan, self._queries(plan))
            ahead = self._start_next(flight) if self.backend.overlaps else None
            answers = flight.wait()
        except DeviceMemoryError as error:
            self._shrink(plan, error)
            return
        self._scheduler.commit(plan)
        self._backoff.fitted(plan.tokens)
        prompt_tokens = self._count(plan)
        replies = list(zip(flight.askers, answers, strict=True))
        queries = sum(chunk.outputs for chunk in plan.chunks)
        # States go first, since a branch's last logits finish it.
        for branch, answer in replies[queries:] + replies[:queries]:
            self._requests.accept(branch, answer)
        if ahead is not None:
            self._scheduler.confirm(ahead.plan)
            self._ahead = ahead
        self._scheduler.tidy()
        if prompt_tokens:
            self._prefill_seconds += time.perf_counter() - started
        else:
            self._decode_seconds += time.perf_counter() - started

    def _plan(self) -> Plan[Branch]:
        if self._scheduler.budget.step_tokens != self._backoff.limit:
            self._scheduler.budget = budget.within(self._budget, self._backoff.limit)
        plan = self._scheduler.plan()
        room = self._scheduler.available_pages * self.backend.page_size
        for branch in plan.unfit:
            self._requests.fail(
                branch.group,
                f"The request has reached {len(branch.tokens):,} tokens, and the cache has room "
                f"for {room:,}. Raise --cache-memory.",
            )
        return plan

    def _queries(self, plan: Plan[Branch]) -> list[Query]:
        return [q for c in plan.chunks if c.outputs for q in c.sequence.queries(c.outputs)]

    def _start(
        self, plan: Plan[Branch], queries: list[Query], carried: list[int] | None = None
    ) -> Flight:
        layout = lay_out(plan, queries, carried)
        return Flight(plan, layout.askers, self.backend.run(layout.step))

    def _start_next(self, flight: Flight) -> Flight | None:
        """Queue the next decode step behind `flight`, so that the device never waits for us."""
        branches, queries, carried = [], [], []
        for index, branch in enumerate(flight.askers):
            if not branch.done and not branch.ends_next():
                if (query := branch.query_ahead()) is None:
                    return None
                branches.append(branch)
                queries.append(query)
                carried.append(index)
        ahead = self._scheduler.plan_ahead(branches)
        if ahead is None:
            return None
        return self._start(ahead, queries, carried)

    def _shrink(self, plan: Plan[Branch], error: DeviceMemoryError) -> None:
        tokens = plan.tokens
        self._scheduler.undo(plan)
        if tokens == 1 or (len(plan.chunks) == 1 and not self.shape.causal):
            group = plan.chunks[0].sequence.group
            self._requests.fail(group, f"The device is out of memory: {error}")
            return
        self._backoff.failed(tokens)
        log.warning("A step of %d tokens ran out of memory. Going on with half as many.", tokens)

    def _count(self, plan: Plan[Branch]) -> int:
        """Record the step, and return how many prompt tokens it computed."""
        total = 0
        for chunk in plan.chunks:
            group = chunk.sequence.group
            length = len(group.request.prompt)
            if group.cached_prompt_tokens is None:
                group.cached_prompt_tokens = min(chunk.start, length)
                self._counts["cached_prompt_tokens"] += group.cached_prompt_tokens
            if chunk.start < length:
                computed = min(chunk.stop, length) - chunk.start
                group.computed_prompt_tokens += computed
                total += computed
        self._counts["computed_prompt_tokens"] += total
        self._counts["steps"] += 1
        self._counts["last_batch"] = len(plan.chunks)
        return total
