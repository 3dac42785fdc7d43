"""Rounds in which contenders take turns, so that a swing in the machine's speed meets them all."""

from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each one's result in each round. Every other round runs them in reverse order."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(results) if number % 2 else results:
            results[name].append(contenders[name]())
    return results
