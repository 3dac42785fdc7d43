"""Which tokens a sample may write next: those of its schema, once its thoughts have ended."""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from rowmill.backends.step import Ints

if TYPE_CHECKING:
    from rowmill.text.schema import Matcher


def only(token: int, vocabulary: int) -> Ints:
    """A mask, as in `Edits.allowed`, that lets one token through."""
    words = np.zeros(-(-vocabulary // 32), np.uint32)
    words[token // 32] = 1 << token % 32
    return words.view(np.int32)


class TokenMasks:
    """Follows one sample that has a schema."""

    def __init__(self, matcher: "Matcher", thinking_end: tuple[int, ...], vocabulary: int) -> None:
        self.thinking = bool(thinking_end)
        self._matcher = matcher
        self._thinking_end = thinking_end
        self._vocabulary = vocabulary
        self._latest: deque[int] = deque(maxlen=len(thinking_end))
        self._forced: deque[int] = deque()

    def mask(self) -> Ints | None:
        if not self.thinking:
            return self._matcher.mask()
        return only(self._forced[0], self._vocabulary) if self._forced else None

    def accept(self, token: int, *, is_end: bool) -> bool:
        """Returns whether the sample is complete."""
        if not self.thinking:
            if not is_end:
                self._matcher.accept(token)
            return is_end or self._matcher.finished
        self._latest.append(token)
        self.thinking = tuple(self._latest) != self._thinking_end
        if self._forced:
            self._forced.popleft()
        elif is_end:
            self._forced.extend(self._thinking_end)
        return False
