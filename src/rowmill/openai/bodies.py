"""The fields that a request body may have. They also make the server's OpenAPI page."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rowmill.engine.request import MAX_SAMPLES, MAX_STOP_LENGTH, MAX_STOPS
from rowmill.openai.failures import ApiError
from rowmill.text.tools.offering import NAME

MAX_ALTERNATIVES = 20
MAX_BIASES = 1024
MAX_MESSAGES = 4096
MAX_TOOLS = 128  # as at OpenAI

Limit = Annotated[int, Field(ge=1, lt=2**31)]
Samples = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
ToolName = Annotated[str, Field(pattern=f"^{NAME}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    # Fields that cannot change the answer.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Fields that we don't support, each with the values at which it does nothing.
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        kept = {}
        for name, value in data.items():
            if value is None or name in cls.IGNORED or value in cls.NEUTRAL.get(name, ()):
                continue
            kept[name] = value
            if len(kept) > len(cls.model_fields) + 1:  # one to refuse is enough
                break
        return kept

    @classmethod
    def read(cls, data: object) -> Self:
        if not isinstance(data, dict):
            raise ApiError("The request's body must be a JSON object.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False)) from None


def _explain(faults: list[ErrorDetails]) -> ApiError:
    """The most telling fault: of a union's branches, the one that got furthest."""
    field = faults[0]["loc"][:1]
    fault = max((f for f in faults if f["loc"][:1] == field), key=lambda f: len(f["loc"]))
    if not fault["loc"]:  # a key that is no valid Unicode
        return ApiError(f"Invalid body: {fault['msg']}.", code="invalid_value")
    *path, last = fault["loc"]
    if fault["type"] == "extra_forbidden":
        param = f"{_spell(path)}.{last}".lstrip(".")
        message = f"The parameter {param} is not supported. Leave it out."
        return ApiError(message, param=param, code="unsupported_parameter")
    param = _spell([*path, last])
    if fault["type"] == "missing":
        message = f"The parameter {param} is required."
        return ApiError(message, param=param, code="missing_required_parameter")
    given = fault["input"]
    shown = f", not {given!r:.60}" if isinstance(given, str | int | float) else ""
    reason = fault["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid {param}: {reason}{shown}.", param=param, code="invalid_value")


def _spell(path: list[int | str]) -> str:
    """As in messages[0].content, without the names that pydantic gives to a union's branches."""
    steps = [
        s for s in path if isinstance(s, int) or not (s in ("str", "constrained-str") or "[" in s)
    ]
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).lstrip(".")


class TextPart(Body):
    IGNORED = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class CalledFunction(Body):
    IGNORED = frozenset({"parsed_arguments"})

    name: ToolName
    arguments: str = Field("", description="A JSON object, as text.")


class EarlierCall(Body):
    IGNORED = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction

    def plain(self) -> dict[str, Any]:
        arguments = parsed_arguments(self.function.arguments, "messages")
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


def parsed_arguments(text: str, param: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        message = f"A call in {param} has the arguments {text!r:.60}, which are no JSON object."
        raise ApiError(message, param=param, code="invalid_value")
    return arguments


class MessageBody(Body):
    IGNORED = frozenset({"name", "annotations", "parsed", "provider_specific_fields"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    tool_calls: list[EarlierCall] = Field([], fail_fast=True, description="An assistant's.")
    tool_call_id: str | None = Field(None, description="The call that a tool message answers.")
    reasoning_content: str | None = Field(None, description="An assistant's thoughts.")
    reasoning: str | None = Field(None, description="The same as reasoning_content.")

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        assistants = self.tool_calls or self.reasoning_content or self.reasoning
        if assistants and self.role != "assistant":
            raise ValueError("only an assistant's message has tool_calls or thoughts")
        if self.content is None and not assistants:
            raise ValueError("a message needs content")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError('a message has a tool_call_id when, and only when, its role is "tool"')
        return self

    def plain(self) -> dict[str, Any]:
        """As a chat template takes it. Templates test for a key, so an idle one is left out."""
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        plain: dict[str, Any] = {"role": "system" if self.role == "developer" else self.role}
        plain["content"] = text
        if self.tool_calls:
            plain["tool_calls"] = [call.plain() for call in self.tool_calls]
        if self.tool_call_id is not None:
            plain["tool_call_id"] = self.tool_call_id
        if thoughts := self.reasoning_content or self.reasoning:
            plain["reasoning_content"] = thoughts
        return plain


Messages = Annotated[
    list[MessageBody], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


class StreamOptions(Body):
    IGNORED = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class NamedSchema(Body):
    IGNORED = frozenset({"name", "description", "strict"})  # every schema is kept strictly

    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    """vLLM's constraints."""

    choice: Choices | None = Field(None, description="The output is one of these.")
    regex: str | None = Field(None, description="The whole output matches it.")
    content: str | dict[str, Any] | None = Field(None, alias="json", description="A JSON Schema.")
    json_object: bool = False


class Function(Body):
    IGNORED = frozenset({"strict"})  # every schema is kept strictly

    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field({}, description="A JSON Schema of an object.")


class FunctionTool(Body):
    IGNORED = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: ToolName


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class SamplingBody(Body):
    """What a chat, a completion and a response share."""

    IGNORED = frozenset(
        {
            "metadata",
            "store",
            "service_tier",
            "safety_identifier",
            "prompt_cache_key",
            "prompt_cache_retention",
        }
    )

    model: str | None = Field(None, description="The model, or an adapter's name.")
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 keep every token.")
    min_p: float = Field(0.0, ge=0, le=1, description="Of the likeliest token's probability.")
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.001, le=1000, description="As in Transformers.")
    logit_bias: dict[str, Bias] = Field({}, max_length=MAX_BIASES, description="By token id.")
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Default: a fresh one.")
    stream: bool = False
    user: Any = Field(None, description="Users at one address count as separate clients.")


class GenerationBody(SamplingBody):
    IGNORED = SamplingBody.IGNORED | {"prediction"}
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "suffix": ("",),
        "echo": (False,),
        "best_of": (1,),
    }

    max_tokens: Limit | None = Field(None, description="Cut to the context that is left.")
    max_completion_tokens: Limit | None = Field(None, description="The same as max_tokens.")
    min_tokens: int = Field(0, ge=0, lt=2**31, description="End tokens are banned until then.")
    ignore_eos: bool = Field(False, description="Go on past end tokens.")
    n: Samples = Field(1, description="Samples of each prompt, which is computed once.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs.read({})
    guided_choice: Choices | None = Field(None, description="As in structured_outputs.")
    guided_regex: str | None = Field(None, description="As in structured_outputs.")
    guided_json: str | dict[str, Any] | None = Field(None, description="As in structured_outputs.")
    stream_options: StreamOptions = StreamOptions()


class ChatBody(GenerationBody):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one turn.")
    reasoning_effort: Effort | None = Field(None, description="none turns thinking off.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="The chat template's variables.")


class CompletionBody(GenerationBody):
    IGNORED = GenerationBody.IGNORED | {"parallel_tool_calls"}
    NEUTRAL: ClassVar = {**GenerationBody.NEUTRAL, "tools": ([],), "tool_choice": ("none", "auto")}

    prompt: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)] = Field(
        description="Text or token ids, or a list of either. It gets no chat template."
    )
    max_tokens: int | None = Field(None, ge=0, lt=2**31, description="With echo, it may be 0.")
    logprobs: Alternatives | None = Field(None, description="Alternatives to report.")
    echo: bool = Field(False, description="Begin with the prompt, and with its logprobs.")
    best_of: Samples | None = Field(None, description="Draw this many, and keep the n likeliest.")
