"""One replica of a model, advanced a step at a time: plan, run, commit."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from rowmill.backends.protocol import Backend, OverlappingBackend, Shape
from rowmill.backends.step import AnswerBatch
from rowmill.engine import budget
from rowmill.engine.allotment import allot
from rowmill.engine.batch import Layout, batch_of_queries, lay_out, queries_of
from rowmill.engine.generation import Sampler
from rowmill.engine.group import Branch
from rowmill.engine.holds import Holds
from rowmill.engine.intake import Intake
from rowmill.engine.plan import Plan
from rowmill.engine.request import EngineStats, Event, Request
from rowmill.engine.settings import EngineSettings
from rowmill.engine.table import RequestTable
from rowmill.errors import DeviceMemoryError, PromptError
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

IMMOVABLE = "This engine's pages do not hold a whole prompt, so they cannot move."


@dataclass(frozen=True)
class RunningStep:
    """A step that the backend has started."""

    plan: Plan[Branch]
    layout: Layout
    wait: Callable[[], AnswerBatch]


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
        self._overlapping = cast(OverlappingBackend, backend) if backend.overlaps else None
        if self._overlapping and self._overlapping.favours_decoding:
            self._budget = budget.in_groups(self._budget)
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
        self._ahead: RunningStep | None = None  # started by the last `step`, for the next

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
        running, self._ahead = self._ahead, None
        if not (running := running or self._start(self._plan())):
            return
        prompt_tokens = self._count(running.plan)
        if self._overlapping:
            self._ahead = self._start_next(running)
        else:
            self._finish(running)
        self._scheduler.tidy()
        if prompt_tokens:
            self._prefill_seconds += time.perf_counter() - started
        else:
            self._decode_seconds += time.perf_counter() - started

    def _plan(self) -> Plan[Branch]:
        self._follow_backoff()
        return self._without_unfit(self._scheduler.plan())

    def _start_next(self, running: RunningStep) -> RunningStep | None:
        """Finish `running`, with the next step queued behind it if that can be planned already."""
        self._follow_backoff()
        owners = running.layout.query_owners
        rows = [n for n, b in enumerate(owners) if len(b.tokens) < b.last_from and not b.done]
        resting = set(running.layout.span_owners)
        plan = self._scheduler.plan_ahead([owners[n] for n in rows], resting)
        if plan is None:
            self._finish(running)
            return None
        return self._start(self._without_unfit(plan), rows, running)

    def _start(
        self, plan: Plan[Branch], carried: Sequence[int] = (), previous: RunningStep | None = None
    ) -> RunningStep | None:
        """Start a step, and finish the `previous` one. None if the plan is empty, or did not fit.

        `carried` has the previous step's queries that choose the carried tokens. That step is
        finished while this one's layers run, so the device waits for no mask or stop string.
        """
        self._scheduler.commit(plan)
        if not (plan.carried or plan.chunks):
            self._finish(previous)
            return None
        backend, size = self.backend, self.backend.page_size
        try:
            if self._overlapping is None:
                layout = lay_out(plan, size, queries_of(plan))
                answers = AnswerBatch([], [], dict(enumerate(backend.run(layout.step)())))
                return RunningStep(plan, layout, lambda: answers)
            layout = lay_out(plan, size, carried=carried)
            ask = self._overlapping.start(layout.step)
            finishing, previous = previous, None  # so that the handler cannot finish it again
            self._finish(finishing)
            return RunningStep(plan, layout, ask(batch_of_queries(plan, layout.query_owners)))
        except DeviceMemoryError as error:
            self._finish(previous)
            self._shrink(plan, error)
            return None

    def _finish(self, running: RunningStep | None) -> None:
        """Wait for a step, and hand out its answers."""
        if running is None:
            return
        answers, layout, carried = running.wait(), running.layout, running.plan.carried
        owners = layout.query_owners
        self._backoff.fitted(len(layout.step.tokens))
        # States go first, since a branch's last logits finish it.
        for row, branch in enumerate(layout.span_owners, len(owners)):
            self._requests.accept(branch, answers[row])
        self._requests.accept_tokens(cast(list[Sampler], carried), answers)
        for row in range(len(carried), len(owners)):
            self._requests.accept(owners[row], answers[row])

    def _follow_backoff(self) -> None:
        if self._scheduler.budget.step_tokens != self._backoff.limit:
            self._scheduler.budget = budget.within(self._budget, self._backoff.limit)

    def _without_unfit(self, plan: Plan[Branch]) -> Plan[Branch]:
        """Fail the requests that the scheduler dropped as too large for the cache."""
        for branch in plan.unfit:
            room = self._scheduler.available_pages * self.backend.page_size
            self._requests.fail(
                branch.group,
                f"The request has reached {len(branch.tokens):,} tokens, and the cache has room "
                f"for {room:,}. Raise --cache-memory.",
            )
        return plan

    def _shrink(self, plan: Plan[Branch], error: DeviceMemoryError) -> None:
        """Halve the next steps, or fail the request if this step cannot be made smaller."""
        tokens = plan.tokens
        self._scheduler.undo()
        if tokens == 1 or (len(plan.chunks) == 1 and not self.shape.causal):
            group = (plan.carried[0] if plan.carried else plan.chunks[0].sequence).group
            self._requests.fail(group, f"The device is out of memory: {error}")
            return
        self._backoff.failed(tokens)
        log.warning("A step of %d tokens ran out of memory. Going on with half as many.", tokens)

    def _count(self, plan: Plan[Branch]) -> int:
        """Record the step, and return how many prompt tokens it computed."""
        total = cached = 0
        for chunk in plan.chunks:
            group = chunk.sequence.group
            length = len(group.request.prompt)
            if group.cached_prompt_tokens is None:
                group.cached_prompt_tokens = min(chunk.start, length)
                cached += group.cached_prompt_tokens
            if chunk.start < length:
                computed = min(chunk.stop, length) - chunk.start
                group.computed_prompt_tokens += computed
                total += computed
        self._counts["computed_prompt_tokens"] += total
        self._counts["cached_prompt_tokens"] += cached
        self._counts["steps"] += 1
        self._counts["last_batch"] = len(plan.carried) + len(plan.chunks)
        return total
