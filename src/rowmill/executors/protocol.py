"""What a parent and a worker say to each other, whatever carries it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import EngineStats
from rowmill.engine.settings import EngineSettings
from rowmill.executors.executor import Assignment, Events

Loader = Callable[[EngineSettings], Stepper]
GREETING = b"rowmill worker\n"  # a child's first words; whatever Python printed before is skipped


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """All that a worker needs. It is pickled, so `load` cannot be a lambda or a closure."""

    settings: EngineSettings
    load: Loader | None = None  # None is the real engine's loader
    heartbeat: float = 1.0  # seconds between an idle worker's messages
    log_level: int = logging.WARNING


@dataclass(frozen=True, slots=True)
class Load:
    """The first command. Until it comes, a worker only imports its libraries."""

    neighbours: int = 0  # as in EngineSettings, which is made before Ray places the workers


@dataclass(frozen=True, slots=True)
class Submit:
    """Items by their keys, to be started in this order."""

    items: Mapping[int, Any]


@dataclass(frozen=True, slots=True)
class Cancel:
    """Each of these items that has no answer yet gets None, so that every item gets exactly one."""

    keys: Sequence[int]


@dataclass(frozen=True, slots=True)
class Shutdown:
    """Close the engine and end, whatever is in flight."""


# An Assignment holds for the Submits after it.
Command = Load | Assignment | Submit | Cancel | Shutdown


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
    """Sent when a step has something to report, and as a heartbeat."""

    stats: EngineStats
    busy_seconds: float  # since the worker was ready
    done: int  # items that it has received, less those that it is still working on
    events: Events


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


WorkerMessage = Loading | Ready | Progress | Log | Ended
Deliver = Callable[[WorkerMessage], None]


class Link(Protocol):
    """One life of one worker. It delivers messages in order, and an Ended when the worker dies."""

    def send(self, commands: Sequence[Command]) -> None:
        """From any thread. Never blocks, and never raises: a dead worker's commands are dropped."""

    def end(self, grace: float) -> None:
        """Wait up to `grace` seconds for the worker to end by itself, then kill it."""


# Starts a worker that runs `worker.work`, without waiting for it. `Deliver` is safe in any thread.
Launch = Callable[[WorkerSpec, Deliver], Link]
