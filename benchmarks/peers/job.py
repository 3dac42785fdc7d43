"""What a runner is given and what it gives back. Every peer's environment imports this."""

import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Tokens = list[int]


@dataclass(frozen=True)
class FileJob:
    """`classify` as a user states it, for an engine that reads the file itself."""

    rows: list[dict[str, object]]
    system: str
    prompt: str


@dataclass(frozen=True)
class Job:
    kind: str  # classify, concurrent, samples, document, stream or start
    model: str  # in the engine's own format
    prompts: list[Tokens]
    new_tokens: int = 1
    n: int = 1
    temperature: float = 0.0
    labels: list[str] = field(default_factory=list)
    label_ids: Tokens = field(default_factory=list)  # one token each
    file: FileJob | None = None
    adapter: str | None = None
    threads: int = 1
    subset: int | None = None  # run only about this many prompts, evenly spaced
    program: str | None = None  # for an engine that is not a Python library

    @property
    def shared(self) -> int:
        """How many tokens all prompts begin with, leaving each at least one of its own."""
        return min(shared_length(*self.prompts), min(map(len, self.prompts)) - 1)

    def by_length(self) -> list[int]:
        return sorted(range(len(self.prompts)), key=lambda row: len(self.prompts[row]))

    def batches(self, size: int) -> list[list[int]]:
        """Rows of about equal length, as a full run would batch them, thinned to the subset."""
        return self.thin(split(self.by_length(), size))

    def rows(self) -> list[int]:
        return sorted(row for (row,) in self.batches(1))

    def thin(self, batches: list[list[int]]) -> list[list[int]]:
        """Whole batches are kept or dropped, so that a subset adds no padding and no small ones."""
        if self.subset is None or self.subset >= len(self.prompts):
            return batches
        count = max(1, round(len(batches) * self.subset / len(self.prompts)))
        return [batches[(2 * k + 1) * len(batches) // (2 * count)] for k in range(count)]


@dataclass(frozen=True)
class Outcome:
    seconds: float  # with the model loaded and warmed up, and the cache cold
    rows: list[int]  # the prompts that ran
    version: str
    peak_bytes: int | None
    labels: Sequence[str | None] = field(default_factory=list)  # for each row; None is no label
    outputs: list[Tokens] = field(default_factory=list)  # for each row, or each sample
    computed_prompt_tokens: int | None = None


def shared_length(*sequences: Sequence[int]) -> int:
    """How many tokens they all begin with."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((k for k, column in columns if len(set(column)) > 1), min(map(len, sequences)))


def split(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def peak_bytes(*, own: bool = True) -> int | None:
    """The peak resident memory of this process, if `own`, plus that of its largest ended child."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    if not own:
        return child
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return child + int(found[1]) * 1024 if found else None
    return child + resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def serve(run: Callable[[Job], Outcome]) -> None:
    """The command names two files: the job to read, and the outcome to write."""
    source, target = map(Path, sys.argv[1:])
    fields = json.loads(source.read_text())
    file = fields.pop("file")
    outcome = run(Job(**fields, file=file and FileJob(**file)))
    target.write_text(json.dumps(asdict(outcome)))
