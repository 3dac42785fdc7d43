"""Opens a backend's memory for a model, and picks the scheduler that manages it."""

from dataclasses import dataclass, replace
from typing import cast

from rowmill.backends.protocol import Backend, Shape, StatefulBackend, WindowedBackend
from rowmill.engine.encoders import EncoderScheduler
from rowmill.engine.group import Branch
from rowmill.engine.plan import Budget
from rowmill.engine.prefix_tree import PrefixTree
from rowmill.engine.recurrent import RecurrentScheduler
from rowmill.engine.scheduler import Scheduler
from rowmill.engine.windows import WindowScheduler
from rowmill.errors import RefusedError

MAX_SNAPSHOTS = 32  # a state may take tens of megabytes


@dataclass(frozen=True)
class Allotment:
    pages: int
    windowed_pages: int | None = None  # if the layers with a window have pages of their own
    states: int = 0

    def fit(self, budget: Budget) -> Budget:
        """Each running sequence needs a state. Up to a quarter are kept for snapshots."""
        if not self.states:
            return budget
        snapshots = min(MAX_SNAPSHOTS, max(1, self.states // 4), self.states - 1)
        return replace(budget, sequences=min(budget.sequences, self.states - snapshots))

    def scheduler(self, shape: Shape, page_size: int, budget: Budget) -> Scheduler[Branch]:
        tree = PrefixTree(self.pages, page_size)
        if not shape.causal:
            return EncoderScheduler(tree, budget)
        if self.states:
            return RecurrentScheduler(tree, budget, shape.long_after, self.states)
        if shape.window and self.windowed_pages:
            return WindowScheduler(
                tree, budget, shape.long_after, shape.window, self.windowed_pages
            )
        return Scheduler(tree, budget, shape.long_after)


def allot(
    backend: Backend, shape: Shape, limit_bytes: int | None, largest: Budget, *, movable: bool
) -> Allotment:
    """With `movable`, a page holds all that its tokens left, so it can go to another engine."""
    if movable and (shape.states or not shape.causal):
        kind = "has recurrent layers" if shape.causal else "is an encoder"
        raise RefusedError(
            f"This model {kind}, so its prompts cannot move between engines. "
            "Run prefill and decode in one engine."
        )
    step = largest.step_tokens, largest.sequences
    if shape.states:
        half = None if limit_bytes is None else limit_bytes // 2
        states = cast(StatefulBackend, backend).open_states(half, largest.sequences + MAX_SNAPSHOTS)
        if states < 1:
            raise RefusedError(
                f"Half of the cache has no room for one sequence's recurrent state of "
                f"{shape.state_bytes:,} bytes. Raise --cache-memory."
            )
        left = None if limit_bytes is None else limit_bytes - states * shape.state_bytes
        allotment = Allotment(backend.open_cache(left, *step), states=states)
    elif shape.window and not movable and isinstance(backend, WindowedBackend):
        split = backend.open_split_cache(limit_bytes, *step)
        allotment = Allotment(split.pages, split.windowed_pages)
    else:
        allotment = Allotment(backend.open_cache(limit_bytes, *step))
    if allotment.pages < 1 or allotment.windowed_pages == 0:
        raise RefusedError(
            f"The cache has no room for a single page of {backend.page_bytes:,} bytes. "
            "Raise --cache-memory."
        )
    return allotment
