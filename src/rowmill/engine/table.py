"""The requests that a stepper has, from their arrival to their Result."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Protocol

from rowmill.backends.step import Answer, AnswerBatch
from rowmill.engine.generation import Sampler, accept_quietly
from rowmill.engine.group import Branch, SequenceGroup
from rowmill.engine.intake import Intake
from rowmill.engine.request import Event, Request, Result
from rowmill.errors import PromptError, RefusedError

COMPILING_THREADS = 4  # so that one slow schema does not hold up the others
IDLE_SECONDS = 0.01  # with nothing else to do, a step waits this long for a schema


class Runner(Protocol):
    """Decides when each branch is computed."""

    def add(self, sequence: Branch, *, first: bool = False) -> None: ...

    def remove(self, sequence: Branch) -> None:
        """Makes it `done`, if it is not yet."""


class RequestTable:
    """With `serving`, a request that has a schema is prepared on a thread, while steps go on.

    `hold` is given the last branch of a request that asks for a hold, while it has its pages.
    """

    def __init__(
        self,
        intake: Intake,
        runner: Runner,
        counts: Counter[str],
        *,
        serving: bool,
        hold: Callable[[Branch], None] | None = None,
    ) -> None:
        self.groups: dict[int, SequenceGroup] = {}
        self.compiling: dict[int, tuple[Request, Future[SequenceGroup]]] = {}
        self._intake = intake
        self._runner = runner
        self._counts = counts
        self._hold = hold
        self._events: list[Event] = []
        # Its threads start with the first schema, and end when the table is dropped.
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, "rowmill-schema") if serving else None

    def __contains__(self, request_id: int) -> bool:
        return request_id in self.groups or request_id in self.compiling

    @property
    def busy(self) -> bool:
        return bool(self.groups or self.compiling or self._events)

    def add(self, request: Request, refusal: str | None = None) -> None:
        """`refusal` is the stepper's own reason not to take it."""
        if request.id in self:
            raise ValueError(f"request {request.id} is already in the engine")
        if refusal is not None:
            self._events.append(Result(request.id, len(request.prompt), error=refusal))
        elif self._threads and request.sampling.schema:
            self.compiling[request.id] = request, self._threads.submit(self._intake.group, request)
        else:
            self._start(request)

    def abort(self, request_id: int) -> None:
        if request_id in self.compiling:
            _, compiled = self.compiling.pop(request_id)
            compiled.cancel()
        if group := self.groups.get(request_id):
            self._withdraw(group)
        self._events = [event for event in self._events if event.id != request_id]

    def step(self, advance: Callable[[], None]) -> list[Event]:
        """Call `advance` if there is anything to compute, and return all that has happened."""
        if self.compiling and not self.groups:
            wait([future for _, future in self.compiling.values()], IDLE_SECONDS, FIRST_COMPLETED)
        for request, compiled in list(self.compiling.values()):
            if compiled.done():
                del self.compiling[request.id]
                self._start(request, compiled)
        if self.groups:
            advance()
        events, self._events = self._events, []
        return events

    def accept(self, branch: Branch, answer: Answer) -> None:
        if branch.done:
            return
        group = branch.group
        group.first_answer_at = group.first_answer_at or time.perf_counter()
        try:
            delta = branch.accept(answer)
            group.unfinished -= branch.finished
            next_round = [] if group.unfinished else group.next_round()
        except PromptError as error:
            self.fail(group, str(error))
            return
        if branch.generates:
            self._counts["output_tokens"] += 1
        if delta is not None:
            self._events.append(delta)
        for later in next_round:  # first in line, while the prompt is cached
            self._runner.add(later, first=True)
        if not group.unfinished:
            if self._hold and group.request.hold and branch.pages:
                self._hold(branch)
            self._report(group, group.result())
        elif branch.finished:
            self._runner.remove(branch)

    def accept_tokens(self, samplers: list[Sampler], answers: AnswerBatch) -> None:
        """`accept` for many samplers: answer n is for sampler n. None is at its first token."""
        eventful = accept_quietly(samplers, answers)
        self._counts["output_tokens"] += len(samplers) - len(eventful)
        for row in eventful:
            self.accept(samplers[row], answers[row])

    def fail(self, group: SequenceGroup, message: str) -> None:
        if self.groups.get(group.request.id) is group:
            self._report(group, group.counted(error=message))

    def _start(self, request: Request, compiled: Future[SequenceGroup] | None = None) -> None:
        try:
            group = compiled.result() if compiled else self._intake.group(request)
        except (PromptError, RefusedError) as error:
            self.add(request, refusal=str(error))
            return
        self.groups[request.id] = group
        self._counts["prompt_tokens"] += len(request.prompt)
        if request.started:
            for branch, choice in zip(group.branches, request.started, strict=False):
                self.accept(branch, choice)
        for branch in group.branches:
            if not branch.done:
                self._runner.add(branch)

    def _report(self, group: SequenceGroup, result: Result) -> None:
        self._withdraw(group)
        self._events.append(result)

    def _withdraw(self, group: SequenceGroup) -> None:
        del self.groups[group.request.id]
        for branch in group.branches:
            self._runner.remove(branch)
        group.branches.clear()  # breaks the cycle, so that the tokens are freed at once
