"""The prompts that a Prompt engine holds for Decoders, until they are pulled or expire."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from rowmill.cluster.driver import Driver, Ticket
from rowmill.engine.request import Request
from rowmill.errors import PromptError

log = logging.getLogger(__name__)

MAX_PROMPTS = 4096


@dataclass
class HeldPrompt:
    request: Request
    driver: Driver
    ticket: Ticket
    touched: float = field(default_factory=time.monotonic)
    _pages: Future[bytes] | None = None

    def touch(self, _: object = None) -> None:
        self.touched = time.monotonic()

    def pages(self) -> Future[bytes]:
        """Copied out of the cache between two steps, once however often a Decoder asks."""
        if self._pages is None:
            self._pages = self.driver.call(lambda engine: engine.export(self.ticket.id))
        return self._pages


class PromptStore:
    """Safe in any thread. A prompt's key is its request's id."""

    def __init__(
        self, drivers: Sequence[Driver], expire_seconds: float, step_timeout: float = math.inf
    ) -> None:
        self.drivers = drivers
        self.expired = 0  # prompts
        self.sent_bytes = 0  # of pages; the LinkServer counts them as they leave
        self._expire_seconds = expire_seconds
        self._step_timeout = step_timeout
        self._held: dict[int, HeldPrompt] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._expire, name="rowmill-expiry", daemon=True).start()

    def __len__(self) -> int:
        return len(self._held)

    @property
    def stuck(self) -> list[Driver]:
        return [driver for driver in self.drivers if driver.step_seconds > self._step_timeout]

    def start(self, requests: Sequence[Request]) -> list[Ticket]:
        """Compute them together on the least busy replica. Raises PromptError, and starts none."""
        with self._lock:
            for request in requests:
                if request.id in self._held:
                    raise PromptError(
                        f"Request {request.id} is already on the Prompt engine. Complete it first, "
                        "or use another id."
                    )
            if len(self._held) + len(requests) > MAX_PROMPTS:
                raise PromptError(f"A Prompt engine holds at most {MAX_PROMPTS:,} prompts at once.")
            stuck = self.stuck
            driver = min(self.drivers, key=lambda d: (d in stuck, self._tokens_to_compute(d)))
            self._check_not_stuck(driver)
            tickets = driver.start(requests)
            for request, ticket in zip(requests, tickets, strict=True):
                held = self._held[request.id] = HeldPrompt(request, driver, ticket)
                ticket.result.add_done_callback(held.touch)
        return tickets

    def find(self, key: int) -> HeldPrompt:
        """Asking for a prompt puts off its expiry. Raises PromptError."""
        if (held := self._held.get(key)) is None:
            raise PromptError(
                f"It holds no request {key}: that was never computed there, was already pulled or "
                f"completed, or expired after {self._expire_seconds:g} s."
            )
        self._check_not_stuck(held.driver)
        held.touch()
        return held

    def release(self, key: int) -> None:
        with self._lock:
            if held := self._held.pop(key, None):
                held.driver.release(held.ticket.id)

    def close(self) -> None:
        self._closed.set()

    def _check_not_stuck(self, driver: Driver) -> None:
        if driver in self.stuck:
            raise PromptError(f"It has finished no step for {self._step_timeout:g} s. Restart it.")

    def _tokens_to_compute(self, driver: Driver) -> int:
        mine = (held for held in self._held.values() if held.driver is driver)
        return sum(len(held.request.prompt) for held in mine if not held.ticket.result.done())

    def _expire(self) -> None:
        while not self._closed.wait(min(1.0, self._expire_seconds / 4)):
            with self._lock:
                now, stale = time.monotonic(), []
                for key, held in self._held.items():
                    if not held.ticket.result.done():
                        held.touch()
                    elif now - held.touched > self._expire_seconds:
                        stale.append(key)
            for key in stale:
                self.release(key)
            if stale:
                self.expired += len(stale)
                log.warning(
                    "Freed the pages of %d prompts that nobody pulled within %g s.",
                    len(stale),
                    self._expire_seconds,
                )
