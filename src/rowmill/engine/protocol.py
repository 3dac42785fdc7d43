"""What a worker drives: our engine, or another with the same methods."""

from typing import Protocol

from rowmill.engine.request import EngineStats, Event, Request


class Stepper(Protocol):
    """Used from one thread at a time."""

    @property
    def description(self) -> str:
        """Says which path runs, such as "cpu (avx2, int8)"."""

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its output may have together."""

    @property
    def layers(self) -> int:
        """The deepest layer that a Pooling may name, or 0 if hidden states are not offered."""

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do or report."""

    @property
    def hungry(self) -> bool:
        """Whether more requests would make the coming steps fuller."""

    def add(self, request: Request) -> None:
        """Queue a request. A bad one never raises: it gets a Result with an error."""

    def abort(self, request_id: int) -> None:
        """Drop a request or a hold, and free its pages. An unknown id is ignored."""

    def step(self) -> list[Event]: ...

    def reset(self) -> None:
        """Forget every request, whatever state an interrupted call left them in."""

    def stats(self) -> EngineStats: ...

    def close(self) -> None: ...
