"""Labels as a tree of their tokens, with a node wherever they part or one of them ends."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

from rowmill.backends.step import Probe
from rowmill.engine.prefix_tree import common_length
from rowmill.errors import PromptError

Tokens = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    """The probabilities of path[:start] come from the nodes above. `probes` ask for the others."""

    path: Tokens
    start: int
    members: list[int]  # the labels that begin with `path`
    above: int | None  # the longest label that `path` begins with, other than its own
    label: int | None = None  # the one that ends here
    children: list["Node"] = field(default_factory=list)
    # One for each token of path[start:], then one for the first tokens of any children.
    probes: tuple[Probe, ...] = ()


@lru_cache(maxsize=64)
def label_tree(labels: tuple[Tokens, ...]) -> Node:
    """The root's path is what all the labels begin with, and it always has children."""
    if () in labels or len(set(labels)) < len(labels):
        raise PromptError("Labels must not be empty, and no two may have the same tokens.")

    def stem(members: list[int]) -> Tokens:
        first, last = min(labels[m] for m in members), max(labels[m] for m in members)
        return first[: common_length(first, last)]

    everyone = list(range(len(labels)))
    root = Node(stem(everyone) if len(labels) > 1 else (), 0, everyone, None)
    nodes = [root]
    for node in nodes:  # which grows
        length = len(node.path)
        onward: defaultdict[int, list[int]] = defaultdict(list)
        for member in node.members:
            if len(labels[member]) == length:
                node.label = member
            else:
                onward[labels[member][length]].append(member)
        above = node.above if node.label is None else node.label
        node.children = [Node(stem(some), length + 1, some, above) for some in onward.values()]
        asked = [(token,) for token in node.path[node.start :]] + [tuple(onward)]
        node.probes = tuple(Probe(tokens, normalised=True) for tokens in asked if tokens)
        nodes += node.children
    return root
