"""What a body says that the output must be: a schema, a choice, a pattern, or calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rowmill.errors import PromptError, RefusedError
from rowmill.openai.bodies import AllowedTools, ChatBody, FunctionTool, GenerationBody, NamedTool
from rowmill.openai.failures import ApiError
from rowmill.text.tools import Tool, Toolbox

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class OutputRule:
    param: str
    schema: str  # for a Sampling
    exact: bool  # else it is a JSON Schema that the finished value must be checked against


def constraint_of(body: GenerationBody) -> OutputRule | None:
    given = dict(_constraints(body))
    if not given:
        return None
    if len(given) > 1:
        raise ApiError(f"Give only one of {' and '.join(given)}.", param=list(given)[1])
    ((param, make),) = given.items()
    _refuse_forced_length(body, param)
    try:
        return make(param)
    except RefusedError as error:
        raise ApiError(f"Invalid {param}: {error}", param=param, code="invalid_value") from None


def _refuse_forced_length(body: GenerationBody, param: str) -> None:
    for name in ("min_tokens", "ignore_eos"):
        if getattr(body, name):
            message = f"{name} is not supported with {param}, whose output ends when it is whole."
            raise ApiError(message, param=name, code="unsupported_parameter")


def _constraints(body: GenerationBody) -> Iterator[tuple[str, Callable[[str], OutputRule]]]:
    if (wanted := body.response_format) is not None:
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(
                'response_format has a json_schema when, and only when, its type is "json_schema".',
                param="response_format",
            )
        if wanted.type != "text":
            schema = wanted.json_schema.content if wanted.json_schema else _ANY_OBJECT
            yield "response_format", partial(_json, schema)
    nested = body.structured_outputs
    spellings: list[tuple[str, object, Callable[[Any, str], OutputRule]]] = [
        ("structured_outputs.json", nested.content, _json),
        ("structured_outputs.json_object", _ANY_OBJECT if nested.json_object else None, _json),
        ("structured_outputs.choice", nested.choice, _choice),
        ("structured_outputs.regex", nested.regex, _regex),
        ("guided_json", body.guided_json, _json),
        ("guided_choice", body.guided_choice, _choice),
        ("guided_regex", body.guided_regex, _regex),
    ]
    for param, value, make in spellings:
        if value is not None:
            yield param, partial(make, value)


def _json(schema: object, param: str) -> OutputRule:
    from rowmill.text.schema import fully_enforced, schema_text

    text = schema_text(schema)
    return OutputRule(param, text, fully_enforced(text))


def _choice(choices: list[str], param: str) -> OutputRule:
    from rowmill.text.schema.rules import one_of

    return OutputRule(param, one_of(choices), exact=True)


def _regex(pattern: str, param: str) -> OutputRule:
    from rowmill.text.schema.rules import matching

    return OutputRule(param, matching(pattern), exact=True)


def toolbox_of(body: ChatBody) -> Toolbox | None:
    """None if no tool may be called. The model is then shown none."""
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    if not body.tools:
        raise ApiError("tool_choice asks for a call, and there are no tools.", param="tool_choice")
    _refuse_forced_length(body, "tools")
    tools = _tools_by_name(body.tools)
    names, required = list(tools), choice == "required"
    if isinstance(choice, NamedTool):
        names, required = [choice.function.name], True
    elif isinstance(choice, AllowedTools):
        names = [named.function.name for named in choice.allowed_tools.tools]
        required = choice.allowed_tools.mode == "required"
    for name in names:
        if name not in tools:
            message = f"tool_choice names {name!r}, and the tools are: {', '.join(tools)}."
            raise ApiError(message, param="tool_choice", code="invalid_value")
    return Toolbox(
        shown=tuple(tools.values()),
        allowed=tuple(tools[name] for name in dict.fromkeys(names)),
        required=required,
        parallel=body.parallel_tool_calls and not isinstance(choice, NamedTool),
    )


def _tools_by_name(given: list[FunctionTool]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        name, param = entry.function.name, f"tools[{index}]"
        if name in tools:
            raise ApiError(f"Two tools are named {name}.", param=param, code="invalid_value")
        try:
            tools[name] = Tool.of(name, entry.function.description, entry.function.parameters)
        except RefusedError as error:
            message = f"Invalid parameters of the tool {name}: {error}"
            raise ApiError(message, param=param, code="invalid_value") from None
    return tools


def check_value(text: str, schema: str, param: str) -> None:
    """Raises ApiError if a finished value breaks a rule that the grammar could not hold it to."""
    from rowmill.text.schema import parse_output

    try:
        parse_output(text, "stop", schema)
    except PromptError as error:
        message = f"The model's output does not fit {param}. {error}"
        raise ApiError(message, param=param, code="output_does_not_fit") from None
