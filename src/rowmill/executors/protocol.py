"""What a parent and a worker say to each other, whatever carries it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import EngineStats, Event, Request, Result
from rowmill.engine.settings import EngineSettings


class RowCodec(Protocol):
    """Turns a job's rows into requests and their results into answers, inside a worker."""

    def open(self, engine: Stepper) -> None:
        """Get ready for this engine's model. Raises RefusedError."""

    def requests(self, index: int, row: Any, ids: Iterator[int]) -> Sequence[Request]:
        """At least one, each with the next of `ids`. Raises PromptError."""

    def answer(self, index: int, results: Sequence[Result]) -> Any:
        """Called once for each row: with one failed Result, if `requests` raised."""


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """All that a worker needs. It is pickled, so its functions are a module's own."""

    settings: EngineSettings
    load: Callable[[EngineSettings], Stepper] | None = None  # None is the real engine's loader
    codec: RowCodec | None = None  # needed only for Chunks
    heartbeat: float = 1.0  # seconds between an idle worker's messages
    log_level: int = logging.WARNING


@dataclass(frozen=True, slots=True)
class Load:
    """The first command. Until it comes, a worker only imports its libraries."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Rows of a job, to be started in this order. A worker takes either Chunks or Requests."""

    id: int
    rows: dict[int, Any]  # by their index in the input


@dataclass(frozen=True, slots=True)
class Abort:
    id: int


@dataclass(frozen=True, slots=True)
class Call:
    """Runs `function(engine, *args)` between two steps. Answered by a Returned."""

    id: int
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Stop:
    """Close the engine and end, whatever is in flight."""


Command = Load | Request | Chunk | Abort | Call | Stop


@dataclass(frozen=True, slots=True)
class Loading:
    """The heartbeat of a worker that is not ready yet."""


@dataclass(frozen=True, slots=True)
class Ready:
    description: str
    context: int
    load_seconds: float
    pid: int  # on the worker's own machine
    sequences: int = 1  # the most that it runs at once


@dataclass(frozen=True, slots=True)
class Progress:
    """Sent after a step (in a job, not after each), after a last Abort, and as a heartbeat."""

    stats: EngineStats
    busy_seconds: float = 0.0  # since the worker was ready
    events: Sequence[Event] = ()  # for Requests
    answers: Sequence[tuple[int, Any]] = ()  # for the rows of Chunks: an index and its answer
    finished_chunks: Sequence[int] = ()  # all their rows have been answered, here or earlier


@dataclass(frozen=True, slots=True)
class Returned:
    id: int
    value: Any = None
    error: str | None = None  # the message of the RowmillError that the function raised


@dataclass(frozen=True, slots=True)
class Log:
    logger: str
    level: int
    text: str


@dataclass(frozen=True, slots=True)
class Ended:
    """A worker's last message: its own if it could still speak, else its link's."""

    reason: str
    refused: bool = False  # a RefusedError: starting it again would not help


Message = Loading | Ready | Progress | Returned | Log | Ended
Deliver = Callable[[Message], None]


class Link(Protocol):
    """One life of one worker. It delivers messages in order, and an Ended when the worker dies."""

    def send(self, commands: Sequence[Command]) -> None:
        """From any thread. Never blocks, and never raises: a dead worker's commands are dropped."""

    def end(self, grace: float) -> None:
        """Wait up to `grace` seconds for the worker to end by itself, then kill it."""


# Starts a worker that runs `loop.work`, without waiting for it. `Deliver` is safe in any thread.
Launch = Callable[[WorkerSpec, Deliver], Link]
