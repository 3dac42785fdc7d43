"""Turns a row, a string or a conversation into the ids that the model reads."""

import datetime
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from rowmill.errors import PromptError, RefusedError
from rowmill.text.chat import ChatTemplate, Message, checked_messages, one_turn, plain_text
from rowmill.text.controls import Controls
from rowmill.text.template import RowTemplate
from rowmill.text.tokenizer import Tokenizer
from rowmill.text.truncation import fit
from rowmill.text.wrapping import Wrapping, find_wrapping
from rowmill.values import row_value

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

MAX_CHARACTERS = 4_000_000
MAX_LABELS = 10_000
MAX_LABEL_LENGTH = 1_000
_MAX_NESTING = 32  # of a message's other keys, such as tool calls
_MAX_VARIABLE_NESTING = 72  # enough for a tool with the deepest schema
_QUICK_CHARACTERS = 200_000  # up to here, counting every token takes a fraction of a second


@row_value
class Encoded:
    ids: tuple[int, ...]
    truncated: bool = False


class PromptEncoder:
    """`date` is the template's today. `context` lets a huge prompt be refused early."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        date: datetime.date | None = None,
        thinking: bool | None = None,
        context: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.date = date or datetime.date.today()
        self.chat = tokenizer.chat_template is not None
        self._thinking = thinking
        self._context = context
        self._controls = Controls(tokenizer)
        self._wrapping = lru_cache(maxsize=32)(self._find_wrapping)
        self._warned_plain = False

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        system: str | None = None,
        max_tokens: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Encoded:
        """A raw string is the caller's own template, so its control tokens count.

        `variables`, such as `tools`, go to the chat template with a list of messages.
        """
        if isinstance(prompt, str):
            build = self._raw if raw else self._turn
            return self._fit(lambda v: build(v["text"], system), {"text": prompt}, max_tokens)
        if isinstance(prompt, Mapping | bytes) or not hasattr(prompt, "__len__"):
            raise PromptError(
                "A prompt must be a string, a list of messages or a list of token ids, "
                f"not {type(prompt).__name__}."
            )
        items: list[Any] = list(prompt)
        if items and isinstance(items[0], Mapping):
            return self._encode_messages(
                checked_messages(items), raw, system, max_tokens, variables
            )
        ids = _checked_ids(items)
        return _encoded(ids[:max_tokens], max_tokens is not None and len(ids) > max_tokens)

    def encode_row(
        self,
        template: RowTemplate,
        fields: Mapping[str, object],
        *,
        raw: bool = False,
        system: str | None = None,
        max_tokens: int | None = None,
    ) -> Encoded:
        """A field's text never becomes a control token."""

        def build(values: Mapping[str, str]) -> list[int]:
            if raw:
                return self._raw_row(template, values, system)
            return self._turn(template.fill(values, template.literals), system)

        return self._fit(build, template.values(fields), max_tokens)

    def encode_plain(
        self, texts: Sequence[str], *, raw: bool, system: str | None, max_tokens: int | None
    ) -> list[Encoded | None]:
        """What `encode` gives for each text, found in one call to the tokenizer.

        None for a text that needs more care: one that is huge, spells a control token or is cut.
        """
        tokenizer, search = self.tokenizer, self._controls.pattern.search
        wrapping = None if raw or not self.chat else self._wrapping(system)
        if (wrapping is None and not raw) or (system and search(system)):
            return [None] * len(texts)
        middles: dict[int, str] = {}  # by the text's index. A raw prompt is all middle.
        for at, text in enumerate(texts):
            if len(text) > _QUICK_CHARACTERS // 2 or search(text):
                continue
            if wrapping is None:
                middles[at] = f"{system}\n\n{text}" if system else text
            elif wrapping.around and text and text == text.strip():
                middles[at] = text.join(wrapping.around)
            elif middle := wrapping.middle(self._template.render(one_turn(text, system))):
                middles[at] = middle
        found: list[Encoded | None] = [None] * len(texts)
        for at, own in zip(middles, tokenizer.encode_all(middles.values()), strict=True):
            if wrapping:
                ids = (*wrapping.head_ids, *own, *wrapping.tail_ids)
            else:
                ids = tuple(tokenizer.started(own))
            if ids and (max_tokens is None or len(ids) <= max_tokens):
                found[at] = Encoded(ids)
        return found

    def label_ids(
        self, labels: Sequence[str], *, raw: bool = False, opening: str = ""
    ) -> tuple[tuple[int, ...], ...]:
        """`opening` and each label, as the model would write them straight after a prompt."""
        if isinstance(labels, str) or not 0 < len(labels) <= MAX_LABELS:
            raise RefusedError(f"labels must be a list of 1 to {MAX_LABELS:,} strings.")
        gap = self._reply_gap(raw)
        spelled: dict[tuple[int, ...], str] = {}
        for label in labels:
            if not isinstance(label, str) or not label.strip() or len(label) > MAX_LABEL_LENGTH:
                raise RefusedError(
                    f"A label must be text of 1 to {MAX_LABEL_LENGTH:,} characters, "
                    f"not {label!r:.60}."
                )
            ids = self._continuation(gap + opening + label)
            if ids in spelled:
                raise RefusedError(
                    f"The labels {spelled[ids]!r} and {label!r} are the same to this model. "
                    "Give each label once."
                )
            spelled[ids] = label
        return tuple(spelled)

    def reply_ids(self, text: str, *, raw: bool = False) -> tuple[int, ...]:
        """`text` as the model would write it straight after a prompt."""
        return self._continuation(self._reply_gap(raw) + text)

    def _fit(
        self,
        build: Callable[[Mapping[str, str]], list[int]],
        values: Mapping[str, str],
        max_tokens: int | None,
    ) -> Encoded:
        if max_tokens is None:
            return _encoded(build(values), False)
        return _encoded(*fit(self.tokenizer, build, values, max_tokens))

    def _encode_messages(
        self,
        messages: list[Message],
        raw: bool,
        system: str | None,
        max_tokens: int | None,
        variables: Mapping[str, Any] | None,
    ) -> Encoded:
        if raw:
            raise PromptError("Messages need the chat template, which raw skips. Give a string.")
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})

        def build(values: Mapping[str, str]) -> list[int]:
            return self._conversation(
                [m | {"content": values.get(str(i), m["content"])} for i, m in enumerate(messages)],
                variables,
            )

        contents = {str(i): m["content"] for i, m in enumerate(messages) if m["role"] != "system"}
        return self._fit(build, contents, max_tokens)

    def _raw(self, text: str, system: str | None) -> list[int]:
        text = f"{system}\n\n{text}" if system else text
        self._check_size(text)
        return self.tokenizer.encode(text, start=True)

    def _raw_row(
        self, template: RowTemplate, values: Mapping[str, str], system: str | None
    ) -> list[int]:
        literals = template.literals
        if system:
            literals = (f"{system}\n\n{literals[0]}", *literals[1:])
        text = template.fill(values, literals)
        self._check_size(text)
        find = self._controls.pattern.findall
        # The usual row: its only control tokens are those that the prompt itself spells.
        if find(text) == [spelling for literal in literals for spelling in find(literal)]:
            return self.tokenizer.encode(text, start=True)
        text = template.fill(values, tuple(map(self._controls.trust, literals)))
        return self.tokenizer.started(self._controls.encode(text))

    def _turn(self, text: str, system: str | None) -> list[int]:
        messages = one_turn(text, system)
        wrapping = self._wrapping(system) if self.chat else None
        if not wrapping or len(text) > _QUICK_CHARACTERS or self._controls.pattern.search(text):
            return self._conversation(messages)
        whole = self._template.render(messages)
        if middle := wrapping.middle(whole):
            return wrapping.head_ids + self.tokenizer.encode(middle) + wrapping.tail_ids
        return self.tokenizer.encode(whole)

    def _conversation(
        self, messages: list[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        self._check_size("".join(m["content"] for m in messages))
        if not self.chat:
            self._warn_plain()
            return self.tokenizer.started(self._controls.encode_as_text(plain_text(messages)))
        hidden = [self._hide(m, _MAX_NESTING) for m in messages]
        for message, copy in zip(messages, hidden, strict=True):
            # A template reads markup such as </think> in the assistant's own earlier turns.
            if message["role"] == "assistant":
                copy["content"] = self._controls.hide(message["content"], keep_markup=True)
        hidden_variables = variables and self._hide(variables, _MAX_VARIABLE_NESTING)
        whole = self._template.render(hidden, variables=hidden_variables)
        self._check_size(whole)
        if hidden == messages and hidden_variables == variables:
            return self.tokenizer.encode(whole)
        return self._controls.encode(self._controls.trust(whole))

    def _hide(self, value: Any, depth: int) -> Any:
        """`Controls.hide` for every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self._controls.hide(value)
        if depth == 0:
            raise PromptError(
                f"A message is nested more than {_MAX_NESTING} deep, "
                f"or a template's variable more than {_MAX_VARIABLE_NESTING}."
            )
        if isinstance(value, Mapping):
            return dict(self._hide(pair, depth) for pair in value.items())
        if isinstance(value, list | tuple):
            return [self._hide(item, depth - 1) for item in value]
        return value

    def _continuation(self, text: str) -> tuple[int, ...]:
        """Encoded after something else, since SentencePiece puts a space before a text's start."""
        for anchor in ("\n", "a:", "a"):
            before = self.tokenizer.encode(anchor)
            ids = self._controls.encode_as_text(anchor + text)
            if before and len(ids) > len(before) and ids[: len(before)] == before:
                return tuple(ids[len(before) :])
        return tuple(self._controls.encode_as_text(text))

    def _reply_gap(self, raw: bool) -> str:
        return " " if raw or not self.chat else self._template.reply_gap()

    def _find_wrapping(self, system: str | None) -> Wrapping | None:
        if system and (len(system) > _QUICK_CHARACTERS or self._controls.pattern.search(system)):
            return None
        return find_wrapping(self.tokenizer, self._controls, self._template, system)

    def _check_size(self, text: str) -> None:
        if len(text) <= _QUICK_CHARACTERS:
            return
        advice = "Shorten it, or use --max-input-tokens."
        if (context := self._context) and (
            len(self.tokenizer.token_ends(text[:MAX_CHARACTERS], context + 1)) > context
        ):
            raise PromptError(
                f"The prompt has {len(text):,} characters, which is more than the model's context "
                f"of {context:,} tokens holds. {advice}"
            )
        if len(text) > MAX_CHARACTERS:
            raise PromptError(
                f"The prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
                f"{advice}"
            )

    def _warn_plain(self) -> None:
        if not self._warned_plain:
            self._warned_plain = True
            log.warning(
                "This model has no chat template, so it gets each prompt as plain text to continue."
            )

    @cached_property
    def _template(self) -> ChatTemplate:
        """Compiled on first use, so that raw prompts work even if it is broken."""
        source = self.tokenizer.chat_template or ""
        return ChatTemplate(source, self.tokenizer.names, self.date, self._thinking)


def _checked_ids(items: list[Any]) -> list[int]:
    try:
        ids = [operator.index(item) for item in items]
    except TypeError:
        raise PromptError("A prompt that is a list must hold messages, or token ids.") from None
    if any(isinstance(item, bool) for item in items) or min(ids, default=0) < 0:
        raise PromptError("A token id must be a whole number of at least 0.")
    return ids


def _encoded(ids: list[int], truncated: bool) -> Encoded:
    if not ids:
        raise PromptError("The prompt is empty, so the model has nothing to continue.")
    return Encoded(tuple(ids), truncated)
