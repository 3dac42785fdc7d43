"""Pairs a sample's tokens with its text, which lacks the end token and any stop string."""

from collections import deque
from collections.abc import Iterable, Sequence

from rowmill.text.detokenizer import Detokenizer
from rowmill.text.tokenizer import Tokenizer


class Alignment:
    """The shares add up to the text. Tokens that come after its last character get none."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt=prompt)
        self._waiting: deque[tuple[int, int]] = deque()  # a token, and its characters
        self._text = ""

    def push(self, tokens: Iterable[int], text: str, *, last: bool) -> list[tuple[int, str]]:
        """The oldest tokens whose text has now come, each with its share."""
        waiting, text = self._waiting, self._text + text
        waiting.extend((token, len(self._detokenizer.push(token))) for token in tokens)
        shares, start = [], 0
        while waiting and start < len(text) and (last or start + waiting[0][1] <= len(text)):
            token, length = waiting.popleft()
            end = len(text) if last and not waiting else start + length
            shares.append((token, text[start:end]))
            start = end
        self._text = text[start:]
        return shares
