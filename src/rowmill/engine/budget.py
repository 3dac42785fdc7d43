"""How large a step is, for each device and use."""

from dataclasses import replace

from rowmill.backends.protocol import PAGE_SIZE
from rowmill.engine.scheduler import Budget
from rowmill.engine.settings import EngineSettings

# On a CPU, 512 tokens repay the widening of each weight many times over, and 128 sequences are
# far past the point where decoding is bound by compute. A GPU needs thousands of tokens to fill.
CPU = Budget(step_tokens=512, sequences=128, beside_decode=128)
GPU = Budget(step_tokens=8192, sequences=512, beside_decode=2048)
LIBRARY_IDLE_BYTES = 256 * 2**20


def step_budget(settings: EngineSettings) -> Budget:
    """The limits that do not depend on the model."""
    base = CPU if settings.device == "cpu" else GPU
    sequences = settings.batch_size or base.sequences
    return Budget(
        step_tokens=max(base.step_tokens, sequences),
        sequences=sequences,
        beside_decode=base.beside_decode if settings.use == "server" else None,
    )


def with_idle_pages(settings: EngineSettings, total_pages: int, page_bytes: int) -> Budget:
    idle = {"job": 0, "library": LIBRARY_IDLE_BYTES // page_bytes, "server": total_pages}
    kept = -(-settings.keep_tokens // PAGE_SIZE)
    return replace(step_budget(settings), idle_pages=max(idle[settings.use], kept))


def halved(budget: Budget, tokens: int) -> Budget:
    """A budget for half of a step of `tokens` that did not fit."""
    step_tokens = tokens // 2
    return replace(budget, step_tokens=step_tokens, sequences=min(budget.sequences, step_tokens))
