"""A run of tokens on its way through the scheduler."""

from array import array

from rowmill.engine.prefix_tree import Page


class Sequence:
    """`pages` hold exactly tokens[:computed], or will once the planned step has run.

    When `computed` reaches the end, the sequence gets logits; then it gains a token or is done.
    """

    def __init__(self, tokens: list[int], adapter: int = 0) -> None:
        self.tokens = tokens
        self.adapter = adapter
        self.computed = 0
        self.pages: list[Page] = []
        self.page_ids = array("i")  # of `pages`, ready to copy into a page table
        self.done = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed
