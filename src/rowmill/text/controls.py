"""Encodes text that spells a control token as ordinary characters.

Encoding the pieces one by one would change the ids at their edges. So a twin tokenizer knows each
control token only under a secret alias: the template's own tokens are swapped for their aliases,
and the whole prompt is encoded in one go.
"""

import os
import re
from functools import cached_property

import tokenizers

from rowmill.text.tokenizer import Tokenizer, mend


class Controls:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        template = tokenizer.chat_template or ""
        # Some checkpoints leave the special flag off markup such as <think> or <|fim_pad|>.
        self._ids: dict[str, int] = {
            entry.content: token
            for token, entry in tokenizer.added.items()
            if entry.special
            or entry.content in tokenizer.names.values()
            or re.fullmatch(r"<[|｜].+[|｜]>", entry.content)
            or (re.fullmatch(r"<.+>|\[.+\]", entry.content) and entry.content in template)
        }
        longest_first = sorted(self._ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._secret = os.urandom(12).hex()
        self._hidden = re.compile(rf"h{self._secret}x(\d+)x")

    def hide(self, text: str, *, keep_markup: bool = False) -> str:
        """Carry a user's text through a chat template: `encode` puts its spellings back."""

        def stand_in(match: re.Match[str]) -> str:
            token = self._ids[match[0]]
            if keep_markup and token not in self._tokenizer.special and "|" not in match[0]:
                return match[0]
            return f"h{self._secret}x{token}x"

        return self.pattern.sub(stand_in, text)

    def trust(self, text: str) -> str:
        """Swap the control tokens in `text` for aliases, which `encode` turns into their ids."""
        return self.pattern.sub(lambda match: self._alias(self._ids[match[0]]), text)

    def encode(self, text: str) -> list[int]:
        """Only the control tokens that went through `trust` come out as such."""
        added = self._tokenizer.added
        text = self._hidden.sub(lambda match: added[int(match[1])].content, text)
        twin, originals = self._twin
        encoding = twin.encode(mend(text), add_special_tokens=False)
        ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in originals:
                ids.append(originals[token])
            elif token in added and self._ids.get(spelling := text[start:end]) == token:
                # A unigram vocabulary has the spelling as an ordinary piece too.
                ids += [t.id for character in spelling for t in twin.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    def encode_as_text(self, text: str) -> list[int]:
        """With no control token. A text that spells none does not need the twin."""
        return self.encode(text) if self.pattern.search(text) else self._tokenizer.encode(text)

    def _alias(self, token: int) -> str:
        return f"t{self._secret}x{token}x"

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Made on first need, since most jobs never meet such a row."""
        twin = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        twin.add_special_tokens(list(self._ids))
        twin.encode_special_tokens = True
        entries = {token: self._tokenizer.added[token] for token in self._ids.values()}
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(token), lstrip=e.lstrip, rstrip=e.rstrip, normalized=e.normalized
                )
                for token, e in entries.items()
            ]
        )
        ids = {entry.content: token for token, entry in twin.get_added_tokens_decoder().items()}
        return twin, {ids[self._alias(token)]: token for token in entries}
