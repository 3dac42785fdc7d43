"""The tools of one request: what the model reads of them, and what it may then write."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rowmill.errors import RefusedError
from rowmill.text.chat import Message
from rowmill.text.tokenizer import Tokenizer, template_of
from rowmill.text.tools.formats import PLAIN, CallFormat, call_format

log = logging.getLogger(__name__)

NAME = r"[A-Za-z0-9_.:-]{1,128}"
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_NOT_A_CALL = r"/[ \t\r\n]*[^{ \t\r\n](?s:.*)/"


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # as they were given, for the model to read
    schema: str  # what confines the arguments

    @staticmethod
    def of(name: str, description: str, parameters: Mapping[str, Any]) -> "Tool":
        """Raises RefusedError if the parameters are no schema of an object."""
        from rowmill.text.schema import schema_text

        parameters = parameters or _NO_ARGUMENTS
        schema = {"type": "object", **parameters}
        if schema["type"] != "object":
            raise RefusedError('A function\'s parameters must have "type": "object".')
        lists_none = schema.get("properties") == {} and not schema.get("required")
        if lists_none and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            schema.setdefault("additionalProperties", False)
        return Tool(name, description, parameters, schema_text(schema))

    def described(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True, slots=True)
class Toolbox:
    shown: tuple[Tool, ...]
    allowed: tuple[Tool, ...]  # those of them that may be called now
    required: bool
    parallel: bool

    def constraint(self, form: CallFormat, answer: str | None) -> str:
        """For `Sampling.schema`. `answer` confines a turn that makes no call."""
        from rowmill.text.schema import rules

        def spell(text: str) -> str:
            marks = "|".join(map(re.escape, form.marks))
            pieces = filter(None, re.split(f"({marks})", text) if marks else [text])
            tokens = form.tokens
            return " ".join(
                rules.token(tokens[p]) if p in tokens else rules.literal(p) for p in pieces
            )

        def call(tool: Tool) -> str:
            return f"{spell(form.before + tool.name + form.middle)} {rules.json_value(tool.schema)}"

        named = [f"call: ({' | '.join(map(call, self.allowed))}) {spell(form.after)}"]
        opening, more = spell(form.opening), ""
        if opening and self.reads_bare(form, answer):
            opening = f"({opening})?"
        if self.parallel and form.between is not None:
            more = f"({spell(form.between)} call)*"
        calls = f"{opening} call {more} {spell(form.closing)}"
        if self.required:
            return rules.constraint(calls, *named)
        if answer is not None:
            if form == PLAIN:
                raise RefusedError(
                    "With this model's chat template, a call cannot be told from a constrained "
                    'answer. Set tool_choice to "required" or "none", or leave the constraint out.'
                )
            expression, *others = rules.parts_of(answer)
            return rules.constraint(f"{calls} | ({expression})", *named, *others)
        if form.bare:
            return rules.constraint(f"{calls} | {_NOT_A_CALL}?", *named)
        return rules.constraint(f"{rules.TEXT}? ({calls})?", *named)

    def reads_bare(self, form: CallFormat, answer: str | None) -> bool:
        """Whether an opening brace begins a call. It does not if it may begin the answer."""
        return form.bare and (self.required or answer is None)


def conversation_for(
    tokenizer: Tokenizer, messages: Sequence[Message], toolbox: Toolbox | None
) -> tuple[list[Message], dict[str, Any]]:
    """The messages as this model's template takes them, and its variable `tools` if it has one."""
    if toolbox is None and not any("tool_calls" in m or m["role"] == "tool" for m in messages):
        return list(messages), {}
    form, turns = call_format(tokenizer), list(messages)
    if form.short_ids:
        turns = [_with_short_ids(message) for message in turns]
    if form == PLAIN or "tool_calls" not in template_of(tokenizer):
        turns = [_calls_as_text(message, form) for message in turns]
    if form == PLAIN:
        return _instructed(_results_as_text(turns), toolbox), {}
    if toolbox is None:
        return turns, {}
    return turns, {
        "tools": [{"type": "function", "function": t.described()} for t in toolbox.shown]
    }


def _with_short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [c | {"id": short(c["id"])} for c in message["tool_calls"]]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    return message


def _calls_as_text(message: Message, form: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [call["function"] for call in message["tool_calls"]]
    text = "\n".join(map(_json, [calls] if form.closing else calls))
    # Markup such as </think> counts in an assistant's content, and must not in its arguments.
    text = re.sub(r"<(?=/?\w+>)", r"\\u003c", text)
    return {"role": "assistant", "content": "\n".join(filter(None, (message["content"], text)))}


def _results_as_text(messages: list[Message]) -> list[Message]:
    """Results that follow each other make one user turn, since roles may have to alternate."""
    turns: list[Message] = []
    for results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if results:
            text = "\n".join(f"The function returned: {message['content']}" for message in run)
            turns.append({"role": "user", "content": text})
        else:
            turns += run
    return turns


def _instructed(messages: list[Message], toolbox: Toolbox | None) -> list[Message]:
    if toolbox is None:
        return messages
    _say_once_that_tools_are_described()
    lines = [
        "You have these functions:",
        *(_json(tool.described()) for tool in toolbox.shown),
        f"{'Call one' if toolbox.required else 'If you need one, call it'} by replying only with "
        '{"name": NAME, "arguments": {...}}.',
    ]
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": "\n".join([first["content"], "", *lines])}, *rest]
    return [{"role": "system", "content": "\n".join(lines)}, *messages]


@cache
def _say_once_that_tools_are_described() -> None:
    log.warning(
        "This model's chat template has no tools in a known format, "
        "so they are described in the system message."
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
