"""Turns a row, a string or a conversation into the ids that the model reads."""

import datetime
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from rowmill.errors import PromptError, RefusedError
from rowmill.text.chat import ChatTemplate, Message, checked_messages, plain_text
from rowmill.text.controls import Controls
from rowmill.text.template import RowTemplate
from rowmill.text.tokenizer import Tokenizer
from rowmill.text.truncation import fit
from rowmill.values import row_value

logger = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

MAX_CHARACTERS = 4_000_000
MAX_LABELS = 10_000
MAX_LABEL_LENGTH = 1_000
_MAX_NESTING = 32  # of a message's other keys, such as tool calls
_MAX_VARIABLE_NESTING = 72  # enough for a tool with the deepest schema
_QUICK_CHARACTERS = 200_000  # up to here, counting every token takes a fraction of a second
_PROBE = "rowmillprobe"


@row_value
class Encoded:
    ids: tuple[int, ...]
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class _EncodedTemplate:
    """What a chat template puts around one user message, already encoded.

    Tokenizers split at control tokens before all else, so the text beyond the two that are
    nearest to the message has the same ids in every row.
    """

    head: str  # ends with the opening control token
    tail: str  # starts with the closing one
    head_length: int  # without those two
    tail_length: int
    head_ids: list[int]
    tail_ids: list[int]
    # If the template only pastes a message in: its text between those two tokens and the message.
    around: tuple[str, str] | None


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
        self._frame = lru_cache(maxsize=32)(self._make_frame)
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
            if raw:
                return self._fit(lambda v: self._raw(v[""], system), {"": prompt}, max_tokens)
            return self._fit(lambda v: self._turn(v[""], system), {"": prompt}, max_tokens)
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
        frame = None if raw or not self.chat else self._frame(system)
        if (frame is None and not raw) or (system and search(system)):
            return [None] * len(texts)
        inner: dict[int, str] = {}
        for at, text in enumerate(texts):
            if len(text) > _QUICK_CHARACTERS // 2 or search(text):
                continue
            if frame is None:
                inner[at] = f"{system}\n\n{text}" if system else text
            elif frame.around and text and text == text.strip():
                inner[at] = text.join(frame.around)
            else:
                whole = self._template.render(_one_turn(text, system))
                if whole.startswith(frame.head) and whole.endswith(frame.tail):
                    inner[at] = whole[frame.head_length : len(whole) - frame.tail_length]
        found: list[Encoded | None] = [None] * len(texts)
        for at, own in zip(inner, tokenizer.encode_all(inner.values()), strict=True):
            ids = (*frame.head_ids, *own, *frame.tail_ids) if frame else (*tokenizer.started(own),)
            if ids and (max_tokens is None or len(ids) <= max_tokens):
                found[at] = Encoded(ids)
        return found

    def label_ids(
        self, labels: Sequence[str], *, raw: bool = False, opening: str = ""
    ) -> tuple[tuple[int, ...], ...]:
        """`opening` and each label, as the model would write them straight after a prompt."""
        if isinstance(labels, str) or not 0 < len(labels) <= MAX_LABELS:
            raise RefusedError(f"labels must be a list of 1 to {MAX_LABELS:,} strings.")
        gap = " " if raw or not self.chat else self._reply_gap()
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
        return self._continuation((" " if raw or not self.chat else self._reply_gap()) + text)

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
        if find(text) == [spelling for literal in literals for spelling in find(literal)]:
            return self.tokenizer.encode(text, start=True)
        text = template.fill(values, tuple(map(self._controls.trust, literals)))
        return self.tokenizer.started(self._controls.encode(text))

    def _turn(self, text: str, system: str | None) -> list[int]:
        messages = _one_turn(text, system)
        frame = self._frame(system) if self.chat else None
        if frame is None or len(text) > _QUICK_CHARACTERS or self._controls.pattern.search(text):
            return self._conversation(messages)
        whole = self._template.render(messages)
        if not (whole.startswith(frame.head) and whole.endswith(frame.tail)):
            return self.tokenizer.encode(whole)
        middle = whole[frame.head_length : len(whole) - frame.tail_length]
        return frame.head_ids + self.tokenizer.encode(middle) + frame.tail_ids

    def _conversation(
        self, messages: list[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        self._check_size("".join(m["content"] for m in messages))
        if not self.chat:
            self._warn_plain()
            return self.tokenizer.started(self._as_text(plain_text(messages)))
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

    def _as_text(self, text: str) -> list[int]:
        if self._controls.pattern.search(text):
            return self._controls.encode(text)
        return self.tokenizer.encode(text)

    def _continuation(self, text: str) -> tuple[int, ...]:
        """Encoded after something else, since SentencePiece puts a space before a text's start."""
        for anchor in ("\n", "a:", "a"):
            before, ids = self.tokenizer.encode(anchor), self._as_text(anchor + text)
            if before and len(ids) > len(before) and ids[: len(before)] == before:
                return tuple(ids[len(before) :])
        return tuple(self._as_text(text))

    def _reply_gap(self) -> str:
        """The space that some templates put between the prompt and the assistant's words."""
        turn = _one_turn("a", None)
        try:
            prompt = self._template.render(turn)
            whole = self._template.render(
                [*turn, {"role": "assistant", "content": _PROBE}], reply=False
            )
        except PromptError:
            return ""
        return " " if whole.startswith(f"{prompt} {_PROBE}") else ""

    def _make_frame(self, system: str | None) -> _EncodedTemplate | None:
        if system and (len(system) > _QUICK_CHARACTERS or self._controls.pattern.search(system)):
            return None
        whole = self._template.render(_one_turn(_PROBE, system))
        before, found, after = whole.partition(_PROBE)
        opening = [*self._controls.pattern.finditer(before)]
        closing = self._controls.pattern.search(after)
        if not (found and opening and closing):
            return None
        head, tail = before[: opening[-1].end()], after[closing.start() :]
        encode = self.tokenizer.encode
        frame = _EncodedTemplate(
            head=head,
            tail=tail,
            head_length=opening[-1].start(),
            tail_length=len(after) - closing.end(),
            head_ids=encode(head)[:-1],
            tail_ids=encode(tail)[1:],
            around=(before[opening[-1].start() :], after[: closing.end()])
            if self._template.pastes(_one_turn(_PROBE, system)) == (before, after)
            else None,
        )
        middle = whole[frame.head_length : len(whole) - frame.tail_length]
        return frame if frame.head_ids + encode(middle) + frame.tail_ids == encode(whole) else None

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
            logger.warning(
                "This model has no chat template, so it gets each prompt as plain text to continue."
            )

    @cached_property
    def _template(self) -> ChatTemplate:
        """Compiled on first use, so that raw prompts work even if it is broken."""
        source = self.tokenizer.chat_template or ""
        return ChatTemplate(source, self.tokenizer.names, self.date, self._thinking)


def _one_turn(text: str, system: str | None) -> list[Message]:
    user = {"role": "user", "content": text}
    return [{"role": "system", "content": system}, user] if system else [user]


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
