"""How large a step is, for each device and use."""

from dataclasses import replace

from rowmill.backends.protocol import PAGE_SIZE
from rowmill.engine.plan import Budget
from rowmill.engine.settings import EngineSettings

# On a CPU, 512 tokens repay the widening of each weight many times over, and 128 sequences are
# far past the point where decoding is bound by compute. A GPU needs thousands of tokens to fill.
CPU = Budget(step_tokens=512, sequences=128, beside_decode=128)
GPU = Budget(step_tokens=8192, sequences=512, beside_decode=2048)
LIBRARY_IDLE_BYTES = 256 * 2**20
# A GPU's cache is allocated anyway, so a job keeps its latest pages. A short prefix that has been
# idle for longer is cheaper to compute again than to search the waiting rows for.
GPU_IDLE_PAGES, GPU_CHEAP_PAGES = 1024, 16
GROUPS = 8  # where newcomers start in groups, each is this share of the slots
PATIENCE = 8  # full steps that must fit before a lowered limit doubles


def step_budget(settings: EngineSettings) -> Budget:
    """The limits that do not depend on the model."""
    base = CPU if settings.device == "cpu" else GPU
    sequences = settings.batch_size or base.sequences
    beside_decode = base.beside_decode if settings.use == "server" else None
    # However many sequences decode, a server has room for a newcomer's prompt.
    step_tokens = max(base.step_tokens, sequences + (beside_decode or 0))
    return Budget(step_tokens, sequences, beside_decode=beside_decode)


def with_idle_pages(settings: EngineSettings, total_pages: int, page_bytes: int) -> Budget:
    """`step_budget`, with how many idle pages to keep in a cache of this size."""
    idle = {"job": 0, "library": LIBRARY_IDLE_BYTES // page_bytes, "server": total_pages}
    kept = -(-settings.keep_tokens // PAGE_SIZE)
    budget = replace(step_budget(settings), idle_pages=max(idle[settings.use], kept))
    if settings.device == "cpu":
        return budget
    idle_pages = max(budget.idle_pages, GPU_IDLE_PAGES)
    return replace(budget, idle_pages=idle_pages, cheap_pages=GPU_CHEAP_PAGES)


def in_groups(budget: Budget) -> Budget:
    """Start a job's rows in groups, so that most steps only decode. A server's never wait."""
    return budget if budget.serving else replace(budget, group=max(1, budget.sequences // GROUPS))


def within(budget: Budget, tokens: int) -> Budget:
    return replace(budget, step_tokens=tokens, sequences=min(budget.sequences, tokens))


class Backoff:
    """A limit on a step's size, which halves when memory runs out and then grows back.

    A step that fails loses work, so each attempt to grow that fails doubles the wait for the next.
    """

    def __init__(self, most: int) -> None:
        self.limit = self._most = most
        self._patience = PATIENCE
        self._full_steps = 0  # since the limit last changed
        self._too_large = 0  # the size that last failed
        self._grew = False  # since then

    def failed(self, size: int) -> None:
        self._patience *= 2 if self._grew else 1
        self.limit, self._too_large, self._full_steps, self._grew = size // 2, size, 0, False

    def fitted(self, size: int) -> None:
        if size >= self._too_large:
            self._patience, self._grew = PATIENCE, False
        self._full_steps += 2 * size > self.limit
        if self._full_steps >= self._patience and self.limit < self._most:
            self.limit, self._full_steps, self._grew = min(self._most, 2 * self.limit), 0, True
