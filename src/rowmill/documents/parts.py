"""Questions about the whole of a document, which is read in parts if it is too long."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rowmill.documents.passages import best_cut
from rowmill.documents.wording import NOTE
from rowmill.engine.request import Request, Result, Sampling, new_id
from rowmill.errors import PromptError
from rowmill.tasks.task import succeeded
from rowmill.tasks.thinking import without_thoughts
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer

NOTE_TOKENS = 200
_PARTS_AT_ONCE = 8
_LEAST_ROOM = 24  # tokens of a part

_GENERAL = re.compile(
    r"\bsummari[sz]|\bsummary\b(?! (judg|dismiss))|\bsum\b.{0,30}\bup\b|\boverview\b|\bgist\b"
    r"|\bsynopsis\b|\brecap\b|\btl;?dr\b|^(please )?outline\b|\bin a nutshell\b"
    r"|\b(main|key|central|overall) (point|idea|topic|theme|finding|takeaway|message|tone)s?\b"
    r"|\bwhat('s| is| are) (it|this|these|they|(the|this|these) \w+) (all )?about\W*$"
    r"|\b(kind|type|sort) of (document|text|file)\b"
    r"|\b(whole|entire) (document|text|file|report|book|paper)\b"
    r"|zusammenfass|\bfass\w*\b.*\bzusammen\b|\brésum(e|er|ez)\b|\bresum(en|ir|o)\b|\briassu[mn]"
    r"|总结|摘要|概括|要約|요약",
    re.IGNORECASE,
)
_EXHAUSTIVE = re.compile(
    r"\b(list|name|find|enumerate|(what|which|who) are) (all|every|each)\b", re.IGNORECASE
)
# Where to end a part, best first: a paragraph, a sentence, a word.
_ENDS = [re.compile(end) for end in (r"\n\s*\n", r"[.!?]\s|[。！？]", r"\s")]

T = TypeVar("T")
Steps = Generator[Sequence[Request], Sequence[Result], T]  # yields requests, and gets their results


def is_general(question: str) -> bool:
    """Whether it is about the whole, as a summary is, so that no one sentence answers it."""
    return bool(_GENERAL.search(question))


def needs_all(question: str) -> bool:
    """Whether passages would not do: it is general, or it asks for all of something."""
    return is_general(question) or bool(_EXHAUSTIVE.search(question))


@dataclass(frozen=True)
class PartReader:
    """`budget` is the tokens of a part's prompt."""

    encoder: PromptEncoder
    budget: int

    def requests(self, text: str, question: str) -> list[Request]:
        """One for each part."""
        parts = _cut(self.encoder.tokenizer, text, self._room(question))
        return [self._request(part, question) for part in parts]

    def notes(self, text: str, question: str, fits: Callable[[str], bool]) -> Steps[str]:
        """Answers the question on each part, and then on parts of the answers, until they fit."""
        tokenizer = self.encoder.tokenizer
        while not fits(text):
            parts, notes = _cut(tokenizer, text, self._room(question)), []
            for start in range(0, len(parts), _PARTS_AT_ONCE):
                some = parts[start : start + _PARTS_AT_ONCE]
                requests = [self._request(part, question) for part in some]
                for request, result in zip(requests, succeeded((yield requests)), strict=True):
                    [sample] = without_thoughts(result, request.prompt, tokenizer)[0].samples
                    notes.append(sample.text.strip())
            before, text = text, "\n\n".join(filter(None, notes))
            if len(parts) == 1 or len(text) >= len(before):  # another round would gain nothing
                break
        return text

    def _request(self, part: str, question: str) -> Request:
        """A note is so short that several fit in the next round's part."""
        ids = self.encoder.encode(NOTE.format(part, question)).ids
        return Request(new_id(), ids, Sampling(max(1, min(NOTE_TOKENS, self.budget // 8))))

    def _room(self, question: str) -> int:
        """Two tokens are left for those that merge where the part meets the template."""
        room = self.budget - len(self._request("", question).prompt) - 2
        if room < _LEAST_ROOM:
            raise PromptError(
                f"The question leaves no room for a part of the document within {self.budget:,} "
                "tokens. Shorten it, or raise --max-input-tokens."
            )
        return room


def _cut(tokenizer: Tokenizer, text: str, tokens: int) -> list[str]:
    parts, start = [], 0
    while start < len(text):
        ahead = text[start : start + 32 * tokens]
        ends = tokenizer.token_ends(ahead, tokens + 1)
        stop = max(1, ends[tokens - 1] if len(ends) > tokens else len(ahead))
        if start + stop < len(text):
            stop = best_cut(ahead, _ENDS, 3 * stop // 4, stop)
        parts.append(ahead[:stop].strip())
        start += stop
    return list(filter(None, parts))
