"""Prompts that begin with solved examples. The examples are encoded once, for every row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from rowmill.engine.prefix_tree import common_length
from rowmill.text.template import RowTemplate

if TYPE_CHECKING:
    from rowmill.text.prompts import Encoded, PromptEncoder

MOST_SHOT_BYTES = 6000
_SHOT_OVERHEAD = 10  # bytes of the prompt around each

T = TypeVar("T")
Ids = tuple[int, ...]
Item = tuple[str, ...]  # the text of each of a template's fields
Shot = tuple[Item, str]  # an example, and its answer as the model should write it


@dataclass(frozen=True)
class PromptStyle:
    raw: bool = False
    system: str | None = None
    max_tokens: int | None = None  # of a prompt without its examples
    remote: bool = False  # the model is at an endpoint


class RowEncoder:
    """Each example is a turn of its own: small models learn nothing from a list in one message."""

    def __init__(
        self,
        encoder: "PromptEncoder",
        template: RowTemplate,
        style: PromptStyle,
        shots: Sequence[Shot] = (),
    ) -> None:
        self._encoder = encoder
        self._template = template
        self._style = style
        self._prefix: Ids = ()  # takes the place of a prompt's first `_replaced` tokens
        self._replaced = 0
        if shots and (style.raw or not encoder.chat):
            self._join_as_text(shots)
        elif shots:
            self._join_as_turns(shots)

    def __call__(self, item: Item) -> "Encoded":
        style = self._style
        return self._with_shots(self._encode(item, style.system, style.max_tokens))

    def encode_plain(self, items: Sequence[Item]) -> "list[Encoded | None]":
        """As `PromptEncoder.encode_plain`."""
        template, style = self._template, self._style
        places, literals = [*map(template.fields.index, template.slots)], template.literals
        form = "%s".join(literal.replace("%", "%%") for literal in literals)
        texts = [form % tuple(map(item.__getitem__, places)) for item in items]
        found = self._encoder.encode_plain(
            texts, raw=style.raw, system=style.system, max_tokens=style.max_tokens
        )
        return [one and self._with_shots(one) for one in found] if self._prefix else found

    def _with_shots(self, encoded: "Encoded") -> "Encoded":
        if not self._prefix:
            return encoded
        return type(encoded)(self._prefix + encoded.ids[self._replaced :], encoded.truncated)

    def _encode(self, item: Item, system: str | None, most: int | None = None) -> "Encoded":
        values = dict(zip(self._template.fields, item, strict=True))
        return self._encoder.encode_row(
            self._template, values, raw=self._style.raw, system=system, max_tokens=most
        )

    def _join_as_text(self, shots: Sequence[Shot]) -> None:
        """The system text and the start token come once, before the first example."""
        system, self._replaced = self._style.system, len(self._encoder.tokenizer.start)
        for item, answer in shots:
            ids = self._encode(item, None if self._prefix else system).ids
            self._prefix += ids[self._replaced :] if self._prefix else ids
            # A blank line has other tokens before a word than at the end of a text.
            self._prefix += self._encoder.reply_ids(f"{answer}\n\nA", raw=True)[:-1]
        self._style = replace(self._style, system=None)

    def _join_as_turns(self, shots: Sequence[Shot]) -> None:
        """Finds where a prompt with the examples and one without begin to agree."""
        turns = []
        for item, answer in shots:
            turns += [self._turn(item), {"role": "assistant", "content": answer}]
        system = self._style.system
        probes = [(text,) * len(self._template.fields) for text in ("a", "1")]
        alone = [self._encode(probe, system).ids for probe in probes]
        after = [self._encoder.encode([*turns, self._turn(p)], system=system).ids for p in probes]
        agreed = common_length(alone[0][::-1], after[0][::-1])
        self._replaced = min(len(alone[0]) - agreed, common_length(*alone))
        self._prefix = after[0][: min(len(after[0]) - agreed, common_length(*after))]

    def _turn(self, item: Item) -> dict[str, str]:
        values = dict(zip(self._template.fields, item, strict=True))
        return {"role": "user", "content": self._template.render(values)}


def shot_bytes(context: int) -> int:
    """The room for examples: about a quarter of the context, at three bytes a token."""
    return min(MOST_SHOT_BYTES, 3 * context // 4)


def those_that_fit(examples: Sequence[tuple[Item, T]], room: int) -> list[tuple[Item, T]]:
    """They are taken in order. One that is too long makes way for the next."""
    chosen = []
    for item, answer in examples:
        size = len(f"{item}{answer}".encode(errors="replace")) + _SHOT_OVERHEAD
        if size <= room:
            room -= size
            chosen.append((item, answer))
    return chosen
