"""The workloads as random token ids, with the real prompts' lengths and shared prefixes."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

SMALL, LARGE, EXPERTS = "Qwen2.5-0.5B", "Qwen2-7B", "experts"
TINY, TINY_EXPERTS = "tiny", "tiny experts"
MODELS = (SMALL, LARGE, EXPERTS)
OUTLINES = Path(__file__).with_name("outlines.json")
LABELS = (3, 4)
TOKEN_IDS = range(5, 2048)  # more than any workload has prompts

Prompts = list[list[int]]


@dataclass(frozen=True)
class Case:
    name: str
    lengths: list[int]  # of the prompts, in the order of their tokens
    shared: list[int]  # with the prompt before
    new_tokens: int = 1
    n: int = 1
    temperature: float = 0.0
    scored: bool = False
    ragged: bool = False  # answers end at different lengths, of which `new_tokens` is the most

    def wanted(self, most: int) -> list[int]:
        """Each prompt's new tokens. A ragged answer has the same chance to end at any token."""
        generator = random.Random(self.name)
        ends = (1 + int(generator.expovariate(2.5 / self.new_tokens)) for _ in self.lengths)
        return [min(most, end if self.ragged else self.new_tokens) for end in ends]

    def prompts(self, seed: int) -> Prompts:
        """Those of another seed share nothing with these, so every round has a cold cache."""
        generator = random.Random(f"{self.name} {seed}")
        forks = generator.sample(TOKEN_IDS, len(self.lengths))
        prompts: Prompts = []
        # Prefixes that end just past a branch. A new prompt avoids them, or it would share more.
        taken: set[tuple[int, ...]] = set()
        for length, shared, fork in zip(self.lengths, self.shared, forks, strict=True):
            before = prompts[-1] if prompts else []
            taken.add(tuple(before[: shared + 1]))
            while (*before[:shared], fork) in taken:
                fork = generator.choice(TOKEN_IDS)
            prompts.append(
                [*before[:shared], fork, *generator.choices(TOKEN_IDS, k=length)][:length]
            )
        generator.shuffle(prompts)
        return prompts


def cases(model: str) -> list[Case]:
    """Those that a target depends on come first, in case the time runs out."""
    outlines = json.loads(OUTLINES.read_text("utf-8"))
    tiny = model in (TINY, TINY_EXPERTS)

    def outlined(name: str, new_tokens: int, *, scored: bool = False) -> Case:
        lengths, shared = outlines[name]["lengths"], outlines[name]["shared"]
        if tiny:
            lengths, shared = [min(n, 40) for n in lengths[:6]], [min(n, 30) for n in shared[:6]]
        return Case(
            name, lengths, shared, min(new_tokens, 3) if tiny else new_tokens, scored=scored
        )

    def samples(n: int, new_tokens: int) -> Case:
        length, count = (20, new_tokens // 32) if tiny else (2048, new_tokens)
        return Case(samples_name(n, new_tokens), [length], [0], count, n, temperature=1.0)

    ragged = replace(outlined("classify", 256), name="ragged", ragged=True)
    if model in (EXPERTS, TINY_EXPERTS):
        return [outlined("classify", 1, scored=True), outlined("concurrent", 200), ragged]
    return [
        outlined("classify", 1, scored=True),
        *(samples(n, 256) for n in (1, 64) if model != SMALL),
        outlined("concurrent", 200),
        ragged,
        outlined("document", 32),
        *(samples(n, 64) for n in (1, 16, 32, 64) if not tiny),
    ]


def samples_name(n: int, new_tokens: int) -> str:
    return f"samples, {n} x {new_tokens}"
