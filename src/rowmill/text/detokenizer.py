"""Turns one sample's tokens into text as they come, and watches for its stop strings."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rowmill.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class _Stops:
    strings: tuple[str, ...]
    whole: re.Pattern[str]
    first: re.Pattern[str]  # the character that any of them starts with


@lru_cache(maxsize=64)
def _compile(strings: tuple[str, ...]) -> _Stops:
    whole = "|".join(map(re.escape, strings))
    first = "".join(re.escape(character) for character in {string[0] for string in strings})
    return _Stops(strings, re.compile(whole), re.compile(f"[{first}]"))


class Detokenizer:
    """The texts from `push` and `flush` add up to the sample's text, and none is taken back.

    So it holds back the bytes of an unfinished character, and text that may begin a stop string.
    """

    __slots__ = ("_bytes", "_held", "_padded", "_stops", "_tokenizer", "stopped")

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), prompt: Sequence[int] = ()
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = _compile(tuple(stop)) if stop else None
        self._held = ""
        self._bytes = b""
        # SentencePiece opens a text with a space that is no part of it. After words, it is real.
        self._padded = tokenizer.pads_start and (not prompt or prompt[-1] in tokenizer.special)
        for token in prompt[-3:]:  # a prompt of ids may end inside a character
            self._complete(tokenizer.piece(token))

    def push(self, token: int) -> str:
        """The text that this token makes certain."""
        if self.stopped:
            return ""
        piece = self._tokenizer.piece(token)
        text = self._complete(piece) if self._bytes or isinstance(piece, bytes) else piece
        if self._padded and text:
            text, self._padded = text.removeprefix(" "), False
        stops = self._stops
        if stops is None:
            return text
        if not piece and self._tokenizer.token_bytes(token).decode() in stops.strings:
            rest = self.flush()  # a special token has no text, but may be named as a stop
            self.stopped = True
            return rest
        return self._release(text, stops)

    def push_all(self, tokens: Sequence[int]) -> str:
        """The same for many tokens, and far quicker where each is whole characters."""
        pieces: list[Any] = list(map(self._tokenizer.piece, tokens))
        if self._stops or self._bytes or self._padded or bytes in map(type, pieces):
            return "".join(map(self.push, tokens))
        return "".join(pieces)

    def flush(self) -> str:
        """What was held back, now that no token follows."""
        if self.stopped:
            return ""
        text, self._bytes = self._bytes.decode("utf-8", "replace"), b""
        if self._stops is not None:
            text = self._release(text, self._stops)
        text, self._held = text + self._held, ""
        return text

    def _complete(self, piece: str | bytes) -> str:
        data = self._bytes + (piece if isinstance(piece, bytes) else piece.encode())
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        return text

    def _release(self, text: str, stops: _Stops) -> str:
        text, self._held = self._held + text, ""
        start = stops.first.search(text)
        if start is None:
            return text
        if found := stops.whole.search(text, start.start()):
            self.stopped = True
            return text[: found.start()]
        while start is not None:
            rest = text[start.start() :]
            if any(string.startswith(rest) for string in stops.strings):
                self._held = rest
                return text[: start.start()]
            start = stops.first.search(text, start.end())
        return text
