"""Tells a thinking model's thoughts from its answer, by the tokens that enclose them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rowmill.text.alignment import Alignment
from rowmill.text.tokenizer import Tokenizer, template_of

_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_MOST_BLANKS = 4  # tokens that a template may put after a mark


class Split(NamedTuple):
    thoughts: str
    content: str


@dataclass(frozen=True, slots=True)
class Thinking:
    opening: int
    closing: int
    begun: bool  # by the prompt. Otherwise the model's first token decides whether it thinks.

    def confine(self, schema: str) -> tuple[str, tuple[int, ...]]:
        """The `schema` and `thinking_end` of a Sampling in which `schema` follows the thoughts."""
        from rowmill.text.schema import rules

        gap = r"/\n{1,2}/?"
        if self.begun:
            return rules.preceded(gap, schema), (self.closing,)
        # To wait for the closing token would leave a model that does not think unconfined.
        thoughts = f"{rules.token(self.opening)} {rules.TEXT}? {rules.token(self.closing)}"
        return rules.preceded(f"({thoughts} {gap})?", schema), ()


def thinking_after(tokenizer: Tokenizer, prompt: Sequence[int]) -> Thinking | None:
    """For a prompt that the chat template made. None if no thoughts can follow it."""
    template = template_of(tokenizer)
    for marks in _MARKS:
        if marks[0] not in template and marks[1] not in template:
            continue
        opening, closing = map(tokenizer.backend.token_to_id, marks)
        if opening is not None and closing is not None:
            visible = [t for t in prompt[-_MOST_BLANKS - 1 :] if tokenizer.token_bytes(t).strip()]
            if visible[-1:] != [closing]:
                return Thinking(opening, closing, begun=visible[-1:] == [opening])
    return None


class ThoughtSplitter:
    """Follows one sample. Space around the thoughts, and newlines after them, are left out."""

    def __init__(self, thinking: Thinking) -> None:
        self.tokens = 0  # of the thoughts, with their marks
        self._thinking = thinking
        self._inside = thinking.begun
        self._first = True
        self._blank: str | None = None  # held back since the last thought; None before the first
        self._in_gap = False

    def push(self, token: int, text: str) -> Split | None:
        """`text` is the token's share, from an Alignment. None says that it is all content."""
        first, self._first = self._first, False
        if first and token == self._thinking.opening:
            self._inside, text = True, ""
        if not self._inside:
            if self._in_gap and text.startswith("\n"):
                self._in_gap = not text.lstrip("\n")
                return Split("", text.lstrip("\n"))
            self._in_gap = False
            return None
        self.tokens += 1
        if token == self._thinking.closing:
            self._inside, self._in_gap = False, True
            return Split("", "")
        text = text.lstrip() if self._blank is None else self._blank + text
        if text:
            self._blank = text[len(text.rstrip()) :]
        return Split(text.rstrip(), "")


def split_thoughts(
    tokenizer: Tokenizer, prompt: Sequence[int], text: str, token_ids: Sequence[int]
) -> Split:
    """Of a whole sample. Thoughts that the token limit cut off leave no content."""
    if (thinking := thinking_after(tokenizer, prompt)) is None:
        return Split("", text)
    splitter = ThoughtSplitter(thinking)
    shares = Alignment(tokenizer, prompt).push(token_ids, text, last=True)
    parts = [splitter.push(token, share) or Split("", share) for token, share in shares]
    return Split("".join(p.thoughts for p in parts), "".join(p.content for p in parts))
