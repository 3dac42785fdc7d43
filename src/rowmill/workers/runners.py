"""Answers a stream of requests to the end: in this process, or on a worker for each device."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from rowmill.engine.budget import step_budget
from rowmill.engine.loader import load_engine, prepare
from rowmill.engine.request import Request, Result
from rowmill.engine.settings import EngineSettings
from rowmill.workers.pool import Lost, Pool, Worker
from rowmill.workers.protocol import Abort, Progress, Ready, WorkerSpec

MAX_LOSSES = 3  # of workers that held one request


class Runner(Protocol):
    description: str
    context: int

    def run(self, requests: Iterable[Request]) -> Iterator[Result]:
        """One Result for each request, in any order. Ids must never be used again."""

    def close(self) -> None: ...


def open_runner(replicas: Sequence[EngineSettings]) -> Runner:
    return _Here(replicas[0]) if len(replicas) == 1 else _Spread(replicas)


class _Here:
    def __init__(self, settings: EngineSettings) -> None:
        self._engine = load_engine(settings)
        self.description = self._engine.description
        self.context = self._engine.context

    def run(self, requests: Iterable[Request]) -> Iterator[Result]:
        engine, upcoming = self._engine, iter(requests)
        try:
            while True:
                while (engine.hungry or not engine.busy) and (request := next(upcoming, None)):
                    engine.add(request)
                if not engine.busy:
                    return
                yield from (event for event in engine.step() if isinstance(event, Result))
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
        try:
            while any(worker.state in ("waiting", "loading") for worker in self._pool.workers):
                if (notice := self._pool.poll()) and isinstance(notice.message, Ready):
                    self.description = notice.message.description
                    self.context = notice.message.context
        except BaseException:
            self.close()
            raise

    def run(self, requests: Iterable[Request]) -> Iterator[Result]:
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
                if (notice := self._pool.poll()) is None:
                    continue
                held = sent.setdefault(notice.worker, {})
                if isinstance(notice.message, Progress):
                    for event in notice.message.events:
                        if isinstance(event, Result) and held.pop(event.id, None):
                            self._pool.forgive(notice.worker)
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
