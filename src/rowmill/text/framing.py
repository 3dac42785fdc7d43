"""A text as an embedding model reads it: between the tokenizer's own marks, and cut to a length."""

from rowmill.text.controls import Controls
from rowmill.text.tokenizer import Tokenizer

_CHARACTERS_A_TOKEN = 8  # a first guess at how much of a long text is needed
_UNSETTLED_TOKENS = 64  # at the end of a part of a text, they may differ from the whole text's


class Framer:
    """Only `start` and `end`, such as [CLS] and [SEP], are ever control tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._controls = Controls(tokenizer)
        unknown = tokenizer.names.get("unk_token"), "[UNK]", "<unk>"
        self._marks = {t for t in tokenizer.special if tokenizer.added[t].content not in unknown}
        probe = tokenizer.backend.encode("a")
        self.start = tuple(tokenizer.start)
        self.end = tuple(probe.ids[len(probe.ids) - probe.special_tokens_mask[::-1].index(0) :])

    def frame(self, text: str, most: int) -> tuple[tuple[int, ...], bool]:
        """At most `most` tokens, and whether the text was cut. It reads little more than those."""
        room = most - len(self.start) - len(self.end)
        reach = _CHARACTERS_A_TOKEN * (room + _UNSETTLED_TOKENS)
        while len(ids := self._encode(text[:reach])) <= room + _UNSETTLED_TOKENS:
            if reach >= len(text):
                break
            reach *= 4
        return (*self.start, *ids[:room], *self.end), len(ids) > room

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text)
        if self._marks.isdisjoint(ids) and not self._controls.pattern.search(text):
            return ids
        return [part for token in self._controls.encode(text) for part in self._spelled(token)]

    def _spelled(self, token: int) -> list[int]:
        """Normalising can make a mark out of other characters, such as full-width ones."""
        if token not in self._marks:
            return [token]
        model, spelling = self._tokenizer.backend.model, self._tokenizer.added[token].content
        return [piece.id for character in spelling for piece in model.tokenize(character)]
