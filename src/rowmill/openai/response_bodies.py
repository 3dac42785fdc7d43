"""The body of /v1/responses, and the chat that says the same."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from rowmill.openai.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Alternatives,
    Body,
    ChatBody,
    Effort,
    Function,
    SamplingBody,
    ToolName,
    parsed_arguments,
)
from rowmill.openai.calls import Call, chat_call
from rowmill.openai.failures import ApiError

_LOGPROBS = "message.output_text.logprobs"
_STORED = ("previous_response_id", "conversation")
# The chat's names for what a response calls otherwise.
_PARAMS = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}


class InputText(Body):
    IGNORED = frozenset({"annotations", "logprobs", "parsed"})

    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


Parts = Annotated[list[InputText], Field(fail_fast=True)]


def _joined(content: str | list[InputText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class _ItemBody(Body):
    IGNORED = frozenset(
        {"id", "status", "phase", "parsed_arguments", "summary", "encrypted_content"}
    )


class MessageItem(_ItemBody):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class FunctionCallItem(_ItemBody):
    type: Literal["function_call"]
    call_id: str
    name: ToolName
    arguments: str


class FunctionOutputItem(_ItemBody):
    IGNORED = _ItemBody.IGNORED | {"name"}

    type: Literal["function_call_output"]
    call_id: str
    output: str | Parts


class ReasoningItem(_ItemBody):
    type: Literal["reasoning"]
    content: Parts = Field([])


def _item_tag(item: object) -> str:
    """In brackets, which keeps it out of the path that an error names."""
    return f"[{item.get('type') or 'message'}]" if isinstance(item, dict) else "[message]"


InputItem = Annotated[
    Annotated[MessageItem, Tag("[message]")]
    | Annotated[FunctionCallItem, Tag("[function_call]")]
    | Annotated[FunctionOutputItem, Tag("[function_call_output]")]
    | Annotated[ReasoningItem, Tag("[reasoning]")],
    Discriminator(
        _item_tag,
        custom_error_type="item_type",
        custom_error_message="Its type should be message, function_call, function_call_output "
        "or reasoning",
    ),
]
InputItems = Annotated[
    list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


class _IsFunction(Body):
    type: Literal["function"]


class ResponseTool(Function, _IsFunction):
    pass


class NamedResponseTool(_IsFunction):
    name: ToolName


class AllowedResponseTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedResponseTool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class TextFormat(Body):
    IGNORED = frozenset({"description", "strict"})  # every schema is kept strictly

    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    content: dict[str, Any] | None = Field(None, alias="schema")


class TextOptions(Body):
    NEUTRAL: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat.read({"type": "text"})


class Reasoning(Body):
    IGNORED = frozenset({"summary", "generate_summary"})  # the thoughts themselves are given

    effort: Effort | None = None


class ResponseBody(SamplingBody):
    IGNORED = SamplingBody.IGNORED - {"metadata"} | {"stream_options"}
    NEUTRAL: ClassVar = {"background": (False,), "truncation": ("disabled",)}

    input: str | InputItems
    instructions: str | None = Field(None, description="A system message before the input.")
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    text: TextOptions = TextOptions()
    tools: list[ResponseTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedResponseTool | AllowedResponseTools = (
        "auto"
    )
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] = Field({}, description="The chat template's variables.")
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        [], fail_fast=True
    )
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = Field({}, max_length=16, description="Given back in the response.")

    def chat(self) -> dict[str, Any]:
        chat = {name: getattr(self, name) for name in SamplingBody.model_fields}
        wanted = self.text.format
        if (wanted.type == "json_schema") != (wanted.content is not None):
            message = 'text.format has a schema when, and only when, its type is "json_schema".'
            raise ApiError(message, param="text.format")
        schema = None if wanted.content is None else {"schema": wanted.content}
        return chat | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "response_format": {"type": wanted.type, "json_schema": schema},
            "tools": [_nested(tool) for tool in self.tools],
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
        }

    def repeated(self) -> dict[str, Any]:
        """The settings that a response gives back."""
        names = {"instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs"}
        names |= {"tools", "tool_choice", "parallel_tool_calls", "reasoning", "metadata"}
        wanted = self.text.format
        shown = {"type", "name", "content"} if wanted.type == "json_schema" else {"type"}
        text = {"format": wanted.model_dump(include=shown, by_alias=True)}
        return self.model_dump(include=names) | {"text": text}

    def _tool_choice(self) -> object:
        choice = self.tool_choice
        if isinstance(choice, AllowedResponseTools):
            allowed = {"mode": choice.mode, "tools": list(map(_nested, choice.tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return choice if isinstance(choice, str) else _nested(choice)

    def _messages(self) -> list[dict[str, Any]]:
        """An assistant's thoughts, words and calls are items of their own, and make one turn."""
        messages: list[dict[str, Any]] = []

        def assistant() -> dict[str, Any]:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "tool_calls": []})
            return messages[-1]

        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for index, item in enumerate(self.input):
            if isinstance(item, FunctionOutputItem):
                text = _joined(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
            elif isinstance(item, FunctionCallItem):
                parsed_arguments(item.arguments, f"input[{index}].arguments")
                function = {"name": item.name, "arguments": item.arguments}
                assistant()["tool_calls"].append({"id": item.call_id, "function": function})
            elif isinstance(item, ReasoningItem):
                if item.content:
                    assistant()["reasoning_content"] = _joined(item.content)
            elif item.role == "assistant":
                turn = assistant()
                turn["content"] = "\n".join(
                    filter(None, (turn.get("content"), _joined(item.content)))
                )
            else:
                messages.append({"role": item.role, "content": _joined(item.content)})
        return messages


def _nested(tool: _IsFunction) -> dict[str, Any]:
    return {"type": "function", "function": {name: v for name, v in tool if name != "type"}}


def response_call(data: object, seed: int | None) -> Call:
    for name in _STORED:
        if isinstance(data, dict) and data.get(name) is not None:
            message = (
                f"{name} is not supported: nothing is stored. Send the earlier items in input."
            )
            raise ApiError(message, param=name, code="unsupported_parameter")
    body = ResponseBody.read(data)
    try:
        call = chat_call(ChatBody.read(body.chat()), seed)
    except ApiError as error:
        if error.param not in _PARAMS:
            raise
        param = _PARAMS[error.param]
        raise ApiError(
            str(error).replace(error.param, param), param=param, code=error.code
        ) from None
    constraint = call.constraint and replace(call.constraint, param="text.format")
    return replace(call, param="input", constraint=constraint, repeated=body.repeated())
