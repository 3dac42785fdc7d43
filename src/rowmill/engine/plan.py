"""What a step may hold, and what a scheduler has put in it."""

from array import array
from dataclasses import dataclass, field
from typing import Generic

from rowmill.engine.prefix_tree import Page
from rowmill.engine.sequence import S
from rowmill.values import row_value

# For a page, the slots that its first slots are to be filled from.
Copies = dict[int, "array[int]"]
_NO_SLOTS = array("i")


@dataclass(frozen=True)
class Budget:
    step_tokens: int
    sequences: int  # at most step_tokens, so that every running sequence can decode in every step
    idle_pages: int = 0  # kept for reuse though no waiting sequence shares them
    # For a server: the most prompt tokens in a step that also decodes.
    beside_decode: int | None = None
    cheap_pages: int = 0  # a prefix this short is not kept beyond `idle_pages`, even if shared
    group: int = 1  # while a job only decodes, its newcomers wait until this many can start

    @property
    def serving(self) -> bool:
        return self.beside_decode is not None


@row_value
class Chunk(Generic[S]):
    sequence: S
    start: int
    stop: int
    outputs: int  # how many of its last tokens need logits


@dataclass
class Plan(Generic[S]):
    """The step has one token of each `carried` sequence, and then the chunks."""

    ahead: bool = False  # planned while the step before runs, so it may preempt no sequence
    carried: list[S] = field(default_factory=list)  # that step is still choosing their tokens
    chunks: list[Chunk[S]] = field(default_factory=list)
    copies: Copies = field(default_factory=dict)
    sources: list[Page] = field(default_factory=list)  # held until the copies are made
    unfit: list[S] = field(default_factory=list)  # dropped: too large for the cache even alone
    windowed_copies: Copies = field(default_factory=dict)
    states_before: list[int] = field(default_factory=list)  # for each sequence, as in `States`
    states_after: list[int] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return len(self.carried) + sum([chunk.stop - chunk.start for chunk in self.chunks])


def add_copies(copies: Copies, source: int, target: int, count: int, page_size: int) -> None:
    """Fill the first `count` slots of page `target` from those of page `source`."""
    slots = copies[target] = copies.get(source, _NO_SLOTS)[:count]  # a copy reads no other copy
    if len(slots) < count:
        slots.extend(range(source * page_size + len(slots), source * page_size + count))
