"""Answers a stream of requests to the end: in this process, or on a worker for each device."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from rowmill.engine.budget import step_budget
from rowmill.engine.request import EngineStats, Request, Result
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_engine, prepare
from rowmill.executors.pool import Lost, Notice, Pool, Worker
from rowmill.executors.protocol import Abort, Progress, Ready, WorkerSpec

MAX_LOSSES = 3  # of workers that held one request

# Called after each step, with the prompt tokens that it computed.
OnStep = Callable[[int], None]


def _ignore(tokens: int) -> None:
    pass


@dataclass
class Usage:
    """What one replica has done, over all its restarts."""

    device: str
    requests: int = 0
    load_seconds: float = 0.0
    busy_seconds: float = 0.0
    lost: int = 0


class Runner(Protocol):
    description: str
    context: int
    usage: list[Usage]

    def run(self, requests: Iterable[Request], on_step: OnStep = _ignore) -> Iterator[Result]:
        """One Result for each request, in any order. Ids must never be used again."""

    def close(self) -> None: ...


def open_runner(replicas: Sequence[EngineSettings]) -> Runner:
    return _Here(replicas[0]) if len(replicas) == 1 else _Spread(replicas)


class _Here:
    def __init__(self, settings: EngineSettings) -> None:
        started = time.perf_counter()
        self._engine = load_engine(settings)
        self.usage = [Usage(settings.device, load_seconds=time.perf_counter() - started)]
        self.description = self._engine.description
        self.context = self._engine.context

    def run(self, requests: Iterable[Request], on_step: OnStep = _ignore) -> Iterator[Result]:
        engine, upcoming = self._engine, iter(requests)
        try:
            while True:
                while (engine.hungry or not engine.busy) and (request := next(upcoming, None)):
                    engine.add(request)
                if not engine.busy:
                    return
                started, before = time.perf_counter(), engine.stats().computed_prompt_tokens
                results = [event for event in engine.step() if isinstance(event, Result)]
                self.usage[0].busy_seconds += time.perf_counter() - started
                self.usage[0].requests += len(results)
                on_step(engine.stats().computed_prompt_tokens - before)
                yield from results
        except BaseException:  # Ctrl-C in a notebook must leave the model usable
            engine.reset()
            raise

    def close(self) -> None:
        self._engine.close()


class _Spread:
    def __init__(self, replicas: Sequence[EngineSettings]) -> None:
        prepare(replicas[0])
        self._pool = Pool([WorkerSpec(settings) for settings in replicas])
        self._depth = 2 * step_budget(replicas[0]).sequences
        self.usage = [Usage(settings.device) for settings in replicas]
        self._latest: dict[Worker, Progress] = {}
        try:
            while any(worker.state in ("waiting", "loading") for worker in self._pool.workers):
                self._poll(_ignore)
        except BaseException:
            self.close()
            raise

    def run(self, requests: Iterable[Request], on_step: OnStep = _ignore) -> Iterator[Result]:
        queue = deque(requests)
        depth = min(self._depth, -(-len(queue) // len(self._pool.workers)))
        sent: dict[Worker, dict[int, Request]] = {}
        losses: Counter[int] = Counter()
        try:
            while queue or any(sent.values()):
                for worker in self._pool.workers:
                    held = sent.setdefault(worker, {})
                    if worker.state == "ready" and queue and len(held) <= depth // 2:
                        batch = [queue.popleft() for _ in range(min(len(queue), depth - len(held)))]
                        held |= {request.id: request for request in batch}
                        worker.send(batch)
                if (notice := self._poll(on_step)) is None:
                    continue
                held = sent.setdefault(notice.worker, {})
                if isinstance(notice.message, Progress):
                    for event in notice.message.events:
                        if isinstance(event, Result) and event.id in held:
                            del held[event.id]
                            self._pool.forgive(notice.worker)
                            self.usage[notice.worker.slot].requests += 1
                            yield event
                elif isinstance(notice.message, Lost):
                    for request in sent.pop(notice.worker).values():
                        losses[request.id] += 1
                        if losses[request.id] < MAX_LOSSES:
                            queue.append(request)
                        else:
                            error = f"Its worker died {MAX_LOSSES} times: {notice.message.reason}"
                            yield Result(request.id, len(request.prompt), error=error)
        finally:
            for worker, held in sent.items():
                if held:
                    worker.send([Abort(request_id) for request_id in held])

    def close(self) -> None:
        self._pool.close()

    def _poll(self, on_step: OnStep) -> Notice | None:
        if (notice := self._pool.poll()) is None:
            return None
        usage, message = self.usage[notice.worker.slot], notice.message
        if isinstance(message, Ready):
            self.description, self.context = message.description, message.context
            usage.load_seconds += message.load_seconds
        elif isinstance(message, Progress):
            before = self._latest.get(notice.worker, Progress(EngineStats()))
            self._latest[notice.worker] = message
            usage.busy_seconds += message.busy_seconds - before.busy_seconds
            on_step(message.stats.computed_prompt_tokens - before.stats.computed_prompt_tokens)
        elif isinstance(message, Lost):
            usage.lost += 1
        return notice
