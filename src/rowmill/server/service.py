"""What the HTTP and TCP fronts ask of whatever runs the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rowmill.engine.request import Delta, EngineStats, Request, Result


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends a request through no fault of its own, in place of a Result. HTTP answers 503."""

    id: int
    reason: str


Listener = Callable[[Delta | Result | Failure], None]


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    device: str
    state: str  # "ready", "loading" or "lost"
    backend: str | None = None  # says which path runs
    pid: int | None = None
    restarts: int = 0
    last_loss: str | None = None
    stats: EngineStats = field(default_factory=EngineStats)  # of its present life
    role: str | None = None  # if it does only a part of each request


class Service(Protocol):
    """Used on the event loop's thread alone, which is also where it calls its listeners."""

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its output together. Known once it has started."""

    @property
    def ready(self) -> bool:
        """Whether a request could be answered now."""

    async def start(self) -> None:
        """Returns once it is ready. Raises RowmillError if it never will be."""

    async def broken(self) -> str:
        """Returns, with the reason, only if it can never answer again."""

    def submit(self, request: Request, listener: Listener) -> None:
        """Never blocks or raises. The listener gets any Deltas, then one Result or Failure."""

    def cancel(self, request_id: int) -> None:
        """Free all that the request holds. Its listener hears no more. An unknown id is ignored."""

    def workers(self) -> Sequence[WorkerStatus]: ...

    async def close(self) -> None:
        """Ends its workers, whether or not `start` returned."""
