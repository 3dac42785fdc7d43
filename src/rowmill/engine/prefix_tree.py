"""The cache's pages, arranged as a tree of the tokens that they hold."""

import heapq
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from rowmill.values import row_value

by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    """Only a full page has children, and only the sequence that made a page adds tokens to it.

    A page is not among its parent's children until it has a token.
    """

    id: int
    parent: "Page | None"  # None for a root, whose id is a `Sequence.root`
    level: int  # how many pages its path has
    tokens: list[int]
    children: list["Page"]  # sorted by tokens; several may have the same ones
    users: int = 0
    depth: float = math.inf  # the layers that are sure to be written; at most its parent's
    windowed_id: int | None = None  # of its page for the layers with a window, while it has one


@row_value
class Match:
    """The longest cached prefix: `pages` to share, then `extra` tokens to copy from `partial`."""

    pages: list[Page]
    partial: Page | None
    extra: int

    def length(self, page_size: int) -> int:
        return len(self.pages) * page_size + self.extra

    def cut(self, length: int, page_size: int) -> "Match":
        """The match of its first `length` tokens."""
        whole, extra = divmod(length, page_size)
        partial = [*self.pages, self.partial][whole] if extra else None
        return Match(self.pages[:whole], partial, extra)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    length = 0
    for x, y in zip(a, b):  # noqa: B905 (a keyword would double the time)
        if x != y:
            break
        length += 1
    return length


class PrefixTree:
    """Every page is free, held (it has users) or idle (kept for reuse until it is evicted).

    A user holds a whole path and lets go leaf first, so the longest-idle page is always a leaf.
    """

    def __init__(self, total_pages: int, page_size: int) -> None:
        self.total_pages = total_pages
        self.page_size = page_size
        self.held_pages = 0
        self.on_free: Callable[[Page], None] | None = None
        self._roots: dict[int, Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()  # longest idle first
        self._freed: list[int] = []  # a heap: reusing low ids keeps the backend's memory small
        self._never_used = 0  # every id from here up

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    @property
    def free_pages(self) -> int:
        return len(self._freed) + self.total_pages - self._never_used

    @property
    def available_pages(self) -> int:
        return self.total_pages - self.held_pages

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def root(self, root_id: int) -> Page:
        if root_id not in self._roots:
            self._roots[root_id] = Page(root_id, None, 0, [], [])
        return self._roots[root_id]

    def match(self, root_id: int, tokens: list[int], limit: int, depth: float = math.inf) -> Match:
        """Find the longest prefix of tokens[:limit] that is cached for at least `depth` layers."""
        size, parents, at = self.page_size, [self.root(root_id)], 0
        while True:  # `parents` has every page whose path holds tokens[:at]
            piece = tokens[at : at + size if at + size < limit else limit]
            whole, places = [], []
            for parent in parents:
                siblings = parent.children
                index = bisect_left(siblings, piece, key=by_tokens)
                places.append((siblings, index))
                if len(piece) == size:
                    while index < len(siblings) and siblings[index].tokens == piece:
                        if siblings[index].depth >= depth:
                            whole.append(siblings[index])
                        index += 1
            if not whole:
                break
            if len(whole) > 1:  # of equal pages, prefer one that still has its windowed page
                whole.sort(key=lambda page: page.windowed_id is None)
            parents, at = whole, at + size
        last, best, extra = parents[0], None, 0
        for siblings, index in places:
            for page in neighbours(siblings, index - 1, index, depth):
                if (length := common_length(page.tokens, piece)) > extra:
                    last, best, extra = page.parent or last, page, length
        return Match(path_to(last), best, extra)

    def acquire(self, path: Sequence[Page]) -> None:
        for page in path:
            if page.users == 0:
                del self._idle[page]
                self.held_pages += 1
            page.users += 1

    def release(self, path: Sequence[Page]) -> None:
        for page in reversed(path):
            page.users -= 1
            if page.users == 0:
                self.held_pages -= 1
                self._idle[page] = None
                if not page.tokens:
                    self._free(page)

    def new_page(self, parent: Page, depth: float) -> Page:
        """An empty page with one user. The caller has checked `available_pages`."""
        if not self._freed and self._never_used == self.total_pages:
            self._free(next(iter(self._idle)))
        if self._freed:
            page_id = heapq.heappop(self._freed)
        else:
            page_id = self._never_used
            self._never_used += 1
        self.held_pages += 1
        return Page(page_id, parent, parent.level + 1, [], [], 1, depth)

    def extend(self, page: Page, tokens: Sequence[int]) -> None:
        assert page.parent is not None
        siblings = page.parent.children
        if page.tokens:
            del siblings[place_of(page, siblings)]
        page.tokens += tokens
        if siblings:
            insort(siblings, page, key=by_tokens)
        else:
            siblings.append(page)

    def prune(self, keep: int, wanted: Callable[[int, list[int]], bool], cheap: int = 0) -> None:
        """Free idle pages down to `keep`, sparing any that alone holds a `wanted` prefix.

        A prefix of up to `cheap` pages is not spared.
        """
        spared = 0
        while (excess := len(self._idle) - keep) > 0 and spared < len(self._idle):
            for page in list(islice(self._idle, spared, spared + excess)):
                if page.children or (page.level > cheap and self._is_needed(page, wanted)):
                    spared += 1
                else:
                    self._free(page)

    def clear(self) -> None:
        for page in list(self._idle):
            self._free(page)

    def _is_needed(self, leaf: Page, wanted: Callable[[int, list[int]], bool]) -> bool:
        assert leaf.parent is not None
        siblings = leaf.parent.children
        place = place_of(leaf, siblings)
        beside = neighbours(siblings, place - 1, place + 1, leaf.depth)
        elsewhere = max((common_length(leaf.tokens, page.tokens) for page in beside), default=0)
        if elsewhere == len(leaf.tokens):
            return False
        path = path_to(leaf)
        prefix: list[int] = []
        for page in path[:-1]:
            prefix += page.tokens
        assert path[0].parent is not None
        return wanted(path[0].parent.id, prefix + leaf.tokens[: elsewhere + 1])

    def _free(self, leaf: Page) -> None:
        assert leaf.parent is not None and not leaf.children
        del self._idle[leaf]
        if leaf.tokens:
            siblings = leaf.parent.children
            del siblings[place_of(leaf, siblings)]
        heapq.heappush(self._freed, leaf.id)
        if self.on_free:
            self.on_free(leaf)


def neighbours(siblings: list[Page], below: int, above: int, depth: float) -> list[Page]:
    """The first page of at least `depth` layers from `below` down, and that from `above` up."""
    while below >= 0 and siblings[below].depth < depth:
        below -= 1
    while above < len(siblings) and siblings[above].depth < depth:
        above += 1
    return siblings[below : below + 1] + siblings[above : above + 1]


def path_to(page: Page) -> list[Page]:
    path = []
    while page.parent is not None:
        path.append(page)
        page = page.parent
    return path[::-1]


def place_of(page: Page, siblings: list[Page]) -> int:
    if siblings[0] is page:
        return 0
    return siblings.index(page, bisect_left(siblings, page.tokens, key=by_tokens))
