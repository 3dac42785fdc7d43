"""One sample of a chat, taken apart into its thoughts, its content and its calls."""

from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rowmill.backends.choice import Choice
from rowmill.engine.request import Delta, Sample
from rowmill.openai.calls import Call
from rowmill.openai.constraints import check_value
from rowmill.openai.failures import ApiError
from rowmill.text.alignment import Alignment
from rowmill.text.thoughts import ThoughtSplitter, thinking_after
from rowmill.text.tokenizer import Tokenizer
from rowmill.text.tools import CallReader, ToolCall, call_format
from rowmill.text.tools.reading import Found


class Piece(NamedTuple):
    kind: Literal["thoughts", "content", "call", "arguments"]
    text: str  # of a call, its name
    scored: Sequence[Choice] = ()  # of content, its tokens, if their log-probabilities are wanted


class Turn:
    """It gives the same pieces, whether a sample comes whole or token by token."""

    def __init__(self, call: Call, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.pieces: list[Piece] = []
        self._call = call
        self._tokenizer = tokenizer
        self._reason: str | None = None
        self._splitter: ThoughtSplitter | None = None
        self._reader: CallReader | None = None
        self._alignment: Alignment | None = None
        if thinking := thinking_after(tokenizer, prompt):
            self._splitter = ThoughtSplitter(thinking)
        if call.toolbox is not None:
            form = call_format(tokenizer)
            self._reader = CallReader(
                form, bare=call.toolbox.reads_bare(form, call.sampling.schema)
            )
        self._prompt = prompt
        self._by_token = bool(thinking or (self._reader and call_format(tokenizer).marks))
        self._choices: deque[Choice] = deque()  # that wait for their text
        self._scored: list[Choice] = []  # that wait for a piece of content

    @property
    def calls(self) -> list[ToolCall]:
        return self._reader.calls if self._reader else []

    @property
    def thought_tokens(self) -> int:
        return self._splitter.tokens if self._splitter else 0

    @property
    def finish_reason(self) -> str | None:
        return "tool_calls" if self._reason == "stop" and self.calls else self._reason

    def text(self, kind: str) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def read(self, sample: Sample) -> list[Piece]:
        return self._push(sample.token_ids, sample.logprobs, sample.text, sample.finish_reason)

    def push(self, delta: Delta) -> list[Piece]:
        choices = None if self._call.sampling.logprobs is None else [delta.choice]
        return self._push([delta.choice.token], choices, delta.text, delta.finish_reason)

    def check(self) -> None:
        """Raises ApiError if it ended by itself, and yet cannot be used."""
        constraint, toolbox = self._call.constraint, self._call.toolbox
        if toolbox is not None and self._reader is not None:
            unfinished = self._reader.cut or (toolbox.required and not self.calls)
            if self._reason == "stop" and unfinished:
                message = "A stop string cut a tool call off. Leave it out of stop."
                raise ApiError(message, param="stop", code="output_does_not_fit")
            schemas = {tool.name: tool.schema for tool in toolbox.allowed}
            for made in self.calls:
                if made.whole:
                    check_value(made.arguments, schemas[made.name], "tools")
        if constraint and not constraint.exact and self.finish_reason == "stop":
            check_value(self.text("content"), constraint.schema, constraint.param)

    def _push(
        self, tokens: Sequence[int], choices: Sequence[Choice] | None, text: str, reason: str | None
    ) -> list[Piece]:
        self._reason, before = reason, len(self.pieces)
        if choices is None and not self._by_token:
            self._add(None, text)
        else:
            self._alignment = self._alignment or Alignment(self._tokenizer, self._prompt)
            self._choices += choices or ()
            for token, share in self._alignment.push(tokens, text, last=reason is not None):
                self._add(token, share)
        if reason is not None and self._reader is not None:
            self.pieces += [Piece(*found, self._scored) for found in self._reader.flush()]
        return self.pieces[before:]

    def _add(self, token: int | None, text: str) -> None:
        choice = self._choices.popleft() if self._choices else None
        if self._splitter and token is not None and (split := self._splitter.push(token, text)):
            if split.thoughts:
                self.pieces.append(Piece("thoughts", split.thoughts))
            if not (text := split.content):
                return
        if choice is not None and token not in self._tokenizer.special:
            self._scored.append(choice)
        parts: list[Found] = self._reader.push(token, text) if self._reader else [("content", text)]
        for kind, found in parts:
            if kind != "content":
                self.pieces.append(Piece(kind, found))
            elif found:
                self.pieces.append(Piece("content", found, self._scored))
                self._scored = []
