"""A run of tokens on its way through the scheduler."""

import math
from array import array
from typing import TypeVar

from rowmill.engine.prefix_tree import Page


class Sequence:
    """`pages` hold exactly tokens[:computed], or will once the planned step has run.

    While it is planned ahead, `computed` also counts the token that is being chosen, and the tree
    learns the last page's tokens only when the page is full or let go.

    Positions from `first_output` on get logits. At its end a sequence gains a token or is done.
    """

    scores_prompt = False  # whether it needs a whole row of logits at every position

    def __init__(self, tokens: list[int], adapter: int = 0) -> None:
        self.tokens = tokens
        self.adapter = adapter
        self.root = adapter  # the id of its pages' tree: see `Scheduler.root_for`
        self.depth: float = math.inf  # the layers that it needs: all, unless it says fewer
        self.computed = 0
        self.pages: list[Page] = []
        self.page_ids = array("i")  # of `pages`, ready to copy into a page table
        self.done = False
        # For a server's scheduler:
        self.client = self.request_id = 0
        self.rank = 0  # its tokens to compute, less those of the sequences that have overtaken it
        # For the schedulers of models with windows or recurrent layers:
        self.matched = 0  # how many of its tokens the tree held when it was admitted
        self.forks_at: int | None = None  # where its request's next round will start from
        self.passed = 0  # how many of its pages lie behind its window
        self.windowed_ids = array("i")  # as `page_ids`, with 0 for those pages

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.tokens) - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache, which holds neither logits nor states."""
        return self.first_output


S = TypeVar("S", bound=Sequence)
