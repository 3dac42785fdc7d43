"""Prompts whose pages stay in the cache between requests, as on their way to another engine."""

from rowmill.backends.protocol import Backend
from rowmill.engine.group import Branch
from rowmill.engine.scheduler import Scheduler
from rowmill.engine.sequence import Sequence
from rowmill.errors import PromptError


class Holds:
    """A hold is a sequence that is never scheduled. It owns its pages until `release`."""

    def __init__(self, scheduler: Scheduler[Branch], backend: Backend) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._held: dict[int, Sequence] = {}

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._held

    def keep(self, finished: Branch) -> None:
        length = len(finished.group.request.prompt)
        hold = self._held[finished.request_id] = Sequence(
            finished.tokens[:length], finished.adapter
        )
        hold.root = finished.root
        self._scheduler.share(hold, finished.pages[: self._scheduler.tree.pages_for(length)])

    def export(self, request_id: int) -> bytes:
        if request_id not in self._held:
            raise PromptError(f"No pages are held for request {request_id}.")
        hold = self._held[request_id]
        return self._backend.read_pages(hold.page_ids, len(hold.tokens))

    def adopt(self, request_id: int, tokens: list[int], adapter: int, data: bytes) -> None:
        tree, page_bytes = self._scheduler.tree, self._backend.page_bytes
        pages = tree.pages_for(len(tokens))
        if len(data) != pages * page_bytes:
            raise PromptError(
                f"{len(tokens):,} tokens take {pages * page_bytes:,} bytes, and {len(data):,} came."
            )
        hold = Sequence(tokens, adapter)
        hold.root = self._scheduler.root_for(hold)
        cached = tree.match(hold.root, tokens, len(tokens)).pages
        if pages - sum(page.users > 0 for page in cached) > tree.available_pages:
            raise PromptError(
                f"The cache has no room for a prompt of {len(tokens):,} tokens. "
                "Raise --cache-memory."
            )
        self._held[request_id] = hold
        self._scheduler.share(hold, cached)
        self._scheduler.fill(hold, hold.pending)
        if len(cached) < pages:
            self._backend.write_pages(
                hold.page_ids[len(cached) :], data[len(cached) * page_bytes :]
            )

    def release(self, request_id: int) -> None:
        if hold := self._held.pop(request_id, None):
            self._scheduler.let_go(hold)
