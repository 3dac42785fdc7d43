"""Takes the calls out of a sample as it is written. A grammar has kept them in their format."""

import re
from dataclasses import dataclass
from typing import Literal

from rowmill.text.tools.formats import CallFormat
from rowmill.text.tools.offering import NAME

_BLANK = " \t\r\n"

Found = tuple[Literal["content", "call", "arguments"], str]  # a call comes as its name


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str = ""
    whole: bool = False


class CallReader:
    """Follows one sample: any content, and then nothing but calls.

    Only a mark's own token begins a call. The same characters in other tokens are content.
    """

    def __init__(self, form: CallFormat, *, bare: bool) -> None:
        self.calls: list[ToolCall] = []
        self._marks = {token: mark for mark, token in form.tokens.items()}
        self._trigger = form.tokens[form.marks[0]] if form.marks else None
        self._head = re.compile(f"{re.escape(form.before)}({NAME}){re.escape(form.middle)}")
        self._bare = bare
        self._calling = False
        self._blank: str | None = ""  # held back, since calls alone have no content; then None
        self._outside = ""  # since the last call's arguments
        self._depth = 0
        self._quoted = self._escaped = False

    def push(self, token: int | None, text: str) -> list[Found]:
        if not self._calling:
            opens = self._bare and self._blank is not None and text.lstrip(_BLANK)[:1] == "{"
            self._calling = opens or (token is not None and token == self._trigger)
        if not self._calling:
            return self._content(text)
        found: list[Found] = []
        text = text if token is None else self._marks.get(token, text)
        while text:
            if self.calls and not (call := self.calls[-1]).whole:
                end = self._scan(call, text)
                call.arguments += text[:end]
                found.append(("arguments", text[:end]))
                text = text[end:]
            elif head := self._head.search(self._outside + text):
                self.calls.append(ToolCall(head[1]))
                found.append(("call", head[1]))
                text, self._outside = head.string[head.end() :], ""
            else:
                text, self._outside = "", self._outside + text
        return found

    def flush(self) -> list[Found]:
        return [("content", self._blank)] if self._blank and not self._calling else []

    @property
    def cut(self) -> bool:
        """Whether calls have begun, and there is none yet or the last lacks its end."""
        return self._calling and not (self.calls and self.calls[-1].whole)

    def _content(self, text: str) -> list[Found]:
        if self._blank is not None:
            if not text.strip(_BLANK):
                self._blank += text
                return []
            text, self._blank = self._blank + text, None
        return [("content", text)]

    def _scan(self, call: ToolCall, text: str) -> int:
        """How much of `text` belongs to the arguments."""
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    call.whole = True
                    return index + 1
        return len(text)
