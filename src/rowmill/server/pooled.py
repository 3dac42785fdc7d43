"""The ordinary Service: whole requests, on the same workers that file jobs use."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowmill.engine.request import EngineStats, Event, Request, Result
from rowmill.errors import RowmillError
from rowmill.executors.pool import DEFAULT_TIMEOUT, Lost, Notice, Pool, Worker
from rowmill.executors.protocol import Abort, Progress, Ready, WorkerSpec
from rowmill.server.routing import Router
from rowmill.server.service import Failure, Listener, WorkerStatus

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Flight:
    request: Request
    listener: Listener
    worker: Worker
    may_retry: bool  # once, in case it was the cause, and never after its client has had a token


class PoolService:
    """A thread polls the pool, and writes `_stats`. All other state belongs to the event loop."""

    def __init__(self, specs: Sequence[WorkerSpec], *, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.context = 0
        self._specs = specs
        self._timeout = timeout
        self._router = Router(len(specs))
        self._status = [WorkerStatus(spec.settings.device, "loading") for spec in specs]
        self._stats = [EngineStats()] * len(specs)
        self._ready: dict[int, Worker] = {}  # by slot
        self._flights: dict[int, _Flight] = {}
        self._settled = asyncio.Event()  # no worker is still on its first load, or all has failed
        self._broken = asyncio.Event()
        self._error: RowmillError | None = None
        self._closing = threading.Event()
        self._poller: threading.Thread | None = None

    @property
    def ready(self) -> bool:
        return bool(self._ready)

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._poller = threading.Thread(target=self._poll, args=(loop,), name="rowmill-pool")
        self._poller.start()
        await self._settled.wait()
        if self._error is not None:
            raise self._error

    async def broken(self) -> str:
        await self._broken.wait()
        return str(self._error)

    def submit(self, request: Request, listener: Listener) -> None:
        if self._ready:
            self._send(request, listener, may_retry=True)
        else:
            listener(Failure(request.id, "No worker is ready: one is being restarted."))

    def cancel(self, request_id: int) -> None:
        if request_id in self._flights:
            self._land(request_id).worker.send([Abort(request_id)])

    def workers(self) -> list[WorkerStatus]:
        return [replace(s, stats=stats) for s, stats in zip(self._status, self._stats, strict=True)]

    async def close(self) -> None:
        self._closing.set()
        if self._poller is not None:
            await asyncio.to_thread(self._poller.join)

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with Pool(self._specs, timeout=self._timeout) as pool:
                while not self._closing.is_set():
                    if notice := pool.poll():
                        self._pass_on(notice, pool, loop)
        except RowmillError as error:
            loop.call_soon_threadsafe(self._break, error)
        except Exception as error:
            log.exception("The workers could not be managed.")
            loop.call_soon_threadsafe(self._break, RowmillError(f"The workers failed: {error!r}"))

    def _pass_on(self, notice: Notice, pool: Pool, loop: asyncio.AbstractEventLoop) -> None:
        match notice.message:
            case Progress() as progress:
                self._stats[notice.worker.slot] = progress.stats
                if not progress.events:
                    return
            case Ready():
                pool.forgive(notice.worker)  # a slot that can load is never given up
            case Lost():
                self._stats[notice.worker.slot] = EngineStats()
        loop.call_soon_threadsafe(self._hear, notice)

    def _hear(self, notice: Notice) -> None:
        worker, slot = notice.worker, notice.worker.slot
        match notice.message:
            case Progress() as progress:
                for event in progress.events:
                    self._deliver(event)
                return
            case Ready() as ready:
                if self._status[slot].last_loss is not None:
                    log.info("%s is back.", worker)
                self.context = ready.context
                self._ready[slot] = worker
                self._status[slot] = replace(
                    self._status[slot], state="ready", backend=ready.description, pid=ready.pid
                )
            case Lost() as lost:
                self._lose(worker, lost)
        if self._ready and all(status.state != "loading" for status in self._status):
            self._settled.set()

    def _deliver(self, event: Event) -> None:
        if flight := self._flights.get(event.id):
            flight.may_retry = False
            if isinstance(event, Result):
                self._land(event.id)
            flight.listener(event)

    def _lose(self, worker: Worker, lost: Lost) -> None:
        slot, before = worker.slot, self._status[worker.slot]
        self._ready.pop(slot, None)
        self._router.forget(slot)
        self._status[slot] = replace(
            before,
            state="loading" if lost.restarting else "lost",
            pid=None,
            restarts=before.restarts + lost.restarting,
            last_loss=lost.reason,
        )
        reason = f"The worker that ran this request was lost: {lost.reason.rstrip('.')}."
        for request_id in [key for key, flight in self._flights.items() if flight.worker is worker]:
            if request_id not in self._flights:  # a listener cancelled it, just now
                continue
            flight = self._land(request_id)
            if flight.may_retry and self._ready:
                self._send(flight.request, flight.listener, may_retry=False)
            else:
                flight.listener(Failure(request_id, reason))

    def _break(self, error: RowmillError) -> None:
        self._error = error
        for worker in list(self._ready.values()):
            self._lose(worker, Lost(str(error), restarting=False))
        self._settled.set()
        self._broken.set()

    def _send(self, request: Request, listener: Listener, *, may_retry: bool) -> None:
        worker = self._ready[self._router.assign(request, list(self._ready))]
        self._flights[request.id] = _Flight(request, listener, worker, may_retry)
        worker.send([request])

    def _land(self, request_id: int) -> _Flight:
        flight = self._flights.pop(request_id)
        self._router.release(flight.request, flight.worker.slot)
        return flight
