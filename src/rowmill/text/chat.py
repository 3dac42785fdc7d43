"""Conversations: their checks, and the checkpoint's chat template that lays them out."""

import dataclasses
import datetime
import json
import logging
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

from rowmill.errors import PromptError, RefusedError
from rowmill.text.pasting import pasted_between

log = logging.getLogger(__name__)

Message = dict[str, Any]

MAX_MESSAGES = 10_000
PROBE = "rowmillprobe"  # a content that can be found again in what a template writes


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _DictMaker:
    """Stands for `dict`. The class itself offers `dict.update(x)`, which the sandbox lets by."""

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)

    def fromkeys(self, keys: Any, value: object = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(jinja2.utils.Namespace):
    """Python finds a namespace's entries as attributes, so none may pose as a special method."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **values: Any) -> _Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **values).items():
        namespace[name] = value
    return namespace


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """Runs in a sandbox: the template comes with the checkpoint, and is not trusted."""

    def __init__(
        self, source: str, names: Mapping[str, str], date: datetime.date, thinking: bool | None
    ) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(dict=_DictMaker(), namespace=_namespace)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise RefusedError(
                f"The model's chat template is not valid Jinja ({error}). Use --raw to skip it."
            ) from error
        self._variables: dict[str, Any] = {
            **environment.globals,
            **names,
            "raise_exception": _raise_exception,
            "strftime_now": date.strftime,
            "tools": None,
            "documents": None,
        }
        self._reserved = {*self._variables, "messages", "add_generation_prompt"}
        self._reserved -= {"tools", "documents"}
        if thinking is not None:
            self._variables["enable_thinking"] = thinking
        self._source = source
        self._said_merged = False

    def render(
        self,
        messages: Sequence[Message],
        *,
        reply: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`reply` ends the text with the opening of the assistant's turn.

        `variables`, such as `tools`, hold only JSON's types.
        """
        given = self._variables
        if variables:
            if taken := sorted(self._reserved.intersection(variables)):
                raise PromptError(f"The chat template's {taken[0]} cannot be set by a request.")
            given = given | dict(variables)
        try:
            return self._render(messages, reply, given)
        except PromptError:
            if [m["role"] for m in messages[:2]] != ["system", "user"]:
                raise
        system, user, *rest = messages
        merged = user | {"content": f"{system['content']}\n\n{user['content']}"}
        text = self._render([merged, *rest], reply, given)
        if not self._said_merged:
            self._said_merged = True
            log.warning(
                "This model's chat template takes no system message, "
                "so the system text opens the first user message."
            )
        return text

    def pastes(self, messages: Sequence[Message]) -> tuple[str, str] | None:
        """The text on each side of the last message's content, if no content could change that."""
        variables = self._variables | {"add_generation_prompt": True}
        return pasted_between(self._template.environment, self._source, variables, messages)

    def reply_gap(self) -> str:
        """The space that some templates put between the prompt and the assistant's words."""
        turn = one_turn("a", None)
        try:
            prompt = self.render(turn)
            whole = self.render([*turn, {"role": "assistant", "content": PROBE}], reply=False)
        except PromptError:
            return ""
        return " " if whole.startswith(f"{prompt} {PROBE}") else ""

    def _render(self, messages: Sequence[Message], reply: bool, given: dict[str, Any]) -> str:
        variables = given | {"messages": messages, "add_generation_prompt": reply}
        try:
            # Template.render would copy its globals twice for every row.
            context = self._template.new_context(variables, shared=True)
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # a template can fail in any way that Python can
            raise PromptError(f"The model's chat template refused the messages: {error}") from error


def one_turn(text: str, system: str | None) -> list[Message]:
    user = {"role": "user", "content": text}
    return [{"role": "system", "content": system}, user] if system else [user]


def plain_text(messages: Sequence[Message]) -> str:
    """The layout for a model with no chat template: one request is just its text."""
    if [m["role"] for m in messages] in (["user"], ["system", "user"]):
        return "\n\n".join(m["content"] for m in messages)
    turns = (f"{m['role'].capitalize()}: {m['content']}\n\n" for m in messages)
    return "".join(turns) + "Assistant:"


def checked_messages(messages: Sequence[object]) -> list[Message]:
    """Copies of plain data, in which the role and the content are strings."""
    if len(messages) > MAX_MESSAGES:
        raise PromptError(f"There are {len(messages):,} messages. The limit is {MAX_MESSAGES:,}.")
    return [_checked(message, number) for number, message in enumerate(messages, 1)]


def _checked(message: object, number: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise PromptError(f'Message {number} must be like {{"role": "user", "content": "..."}}.')
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, list | tuple):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts):
            raise PromptError(f"Message {number} has a part that is not text. Only text is read.")
        content = "\n".join(texts)
    if not isinstance(content, str):
        raise PromptError(f"The content of message {number} must be a string.")
    checked = {**message, "role": "system" if role == "developer" else role, "content": content}
    try:
        return {key: _plain(value) for key, value in checked.items()}
    except RecursionError:
        raise PromptError(f"Message {number} is nested too deep, or holds itself.") from None


def _plain(value: Any) -> Any:
    """A template may call any public method of what it is given, so it gets only JSON's types."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return _plain(value.model_dump()) if hasattr(value, "model_dump") else str(value)
