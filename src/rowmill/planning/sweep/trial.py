"""What a sweep asks for, and what it measures at each number of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.checks import check_integer, check_number
from rowmill.engine.request import MAX_SAMPLES
from rowmill.planning.workload import PromptSpan, Workload


@dataclass(frozen=True)
class Trial:
    prompt_tokens: int
    new_tokens: int
    distinct: bool = False  # n different prompts, in place of n samples of one
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_integer("--prompt-tokens", self.prompt_tokens, 1, 2**20)
        check_integer("--new-tokens", self.new_tokens, 1, 2**20)
        check_number("--top-p", self.top_p, 0, 1)

    def workload(self, n: int) -> Workload:
        if self.distinct:
            return Workload([PromptSpan(self.prompt_tokens, self.new_tokens)] * n)
        return Workload([PromptSpan(self.prompt_tokens, self.new_tokens, n)])


@dataclass(frozen=True)
class Point:
    """None stands for what could not be observed."""

    n: int
    seconds: float
    prefill_seconds: float | None = None
    decode_seconds: float | None = None
    prompt_tokens: int | None = None  # of one prompt
    computed_prompt_tokens: int | None = None
    output_tokens: int | None = None
    preemptions: int | None = None


def counts_of(given: Sequence[int]) -> list[int]:
    """In order, and with the single sample that the others are compared to."""
    for n in given:
        check_integer("-n", n, 1, MAX_SAMPLES)
    return sorted({1, *given})
