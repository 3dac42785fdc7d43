"""The executor, as the HTTP and TCP fronts see it: on the event loop, with a listener a request."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from rowmill.engine.request import Delta, Request, Result
from rowmill.errors import RowmillError
from rowmill.executors.executor import Events, Executor, Failure, WorkerStatus

log = logging.getLogger(__name__)

Listener = Callable[[Delta | Result | Failure], None]


class Service:
    """A thread takes the executor's events. Listeners are called on the event loop's thread."""

    def __init__(self, executor: AbstractContextManager[Executor]) -> None:
        self._opening = executor
        self._listeners: dict[int, Listener] = {}  # by request
        self._settled = asyncio.Event()  # no worker is still on its first load, or all has failed
        self._broken = asyncio.Event()
        self._error: RowmillError | None = None
        self._closing = threading.Event()
        self._poller: threading.Thread | None = None

    @property
    def context(self) -> int:
        return self._executor.context

    @property
    def ready(self) -> bool:
        """Whether a request could be answered now."""
        return self._error is None and any(w.state == "ready" for w in self._executor.workers)

    def workers(self) -> Sequence[WorkerStatus]:
        return self._executor.workers

    async def start(self) -> None:
        """Returns once it is ready. Raises RowmillError if it never will be."""
        loop = asyncio.get_running_loop()
        self._poller = threading.Thread(target=self._poll, args=(loop,), name="rowmill-pool")
        self._poller.start()
        await self._settled.wait()
        if self._error is not None:
            raise self._error

    async def broken(self) -> str:
        """Returns, with the reason, only if it can never answer again."""
        await self._broken.wait()
        return str(self._error)

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        """Never blocks or raises. Each request's Deltas end with one Result or Failure."""
        if self._error is not None:
            listener(Failure(str(self._error)))
            return
        self._listeners.update((request.id, listener) for request in requests)
        self._executor.submit({request.id: request for request in requests})

    def cancel(self, ids: Sequence[int]) -> None:
        """Free all that these requests hold. Their listeners hear no more."""
        if unfinished := {id_ for id_ in ids if self._listeners.pop(id_, None)}:
            self._executor.cancel(unfinished)

    async def close(self) -> None:
        """Ends its workers, whether or not `start` returned."""
        self._closing.set()
        if self._poller is not None:
            await asyncio.to_thread(self._poller.join)

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with self._opening as self._executor:
                while not self._closing.is_set():
                    if (events := self._executor.events()).deltas or events.answers:
                        loop.call_soon_threadsafe(self._deliver, events)
                    elif not self._settled.is_set() and self.ready and not self._loading():
                        loop.call_soon_threadsafe(self._settled.set)
        except RowmillError as error:
            loop.call_soon_threadsafe(self._break, error)
        except Exception as error:
            log.exception("The workers could not be managed.")
            loop.call_soon_threadsafe(self._break, RowmillError(f"The workers failed: {error!r}"))

    def _loading(self) -> bool:
        return any(worker.state == "loading" for worker in self._executor.workers)

    def _deliver(self, events: Events) -> None:
        for delta in events.deltas:
            if listener := self._listeners.get(delta.id):
                listener(delta)
        for key, answer in events.answers:
            if listener := self._listeners.pop(key, None):
                listener(answer)

    def _break(self, error: RowmillError) -> None:
        self._error = error
        self._deliver(Events(answers=[(key, Failure(str(error))) for key in self._listeners]))
        self._settled.set()
        self._broken.set()
