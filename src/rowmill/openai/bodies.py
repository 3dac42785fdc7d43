"""The fields that a request body may have. They also make the server's OpenAPI page."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rowmill.engine.request import MAX_SAMPLES, MAX_STOP_LENGTH, MAX_STOPS
from rowmill.openai.failures import ApiError

MAX_ALTERNATIVES = 20
MAX_BIASES = 1024
MAX_MESSAGES = 4096

Limit = Annotated[int, Field(ge=1, lt=2**31)]
Samples = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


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
    return ApiError(f"Invalid {param}: {fault['msg']}{shown}.", param=param, code="invalid_value")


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


class Message(Body):
    IGNORED = frozenset({"name", "annotations", "parsed"})
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    def plain(self) -> dict[str, str]:
        """As a chat template takes it."""
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class StreamOptions(Body):
    IGNORED = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


class NamedSchema(Body):
    IGNORED = frozenset({"name", "description", "strict"})  # every schema is kept strictly

    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationBody(Body):
    IGNORED = frozenset(
        {
            "user",
            "metadata",
            "store",
            "service_tier",
            "safety_identifier",
            "prompt_cache_key",
            "prompt_cache_retention",
            "parallel_tool_calls",
            "prediction",
        }
    )
    NEUTRAL: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "suffix": ("",),
        "min_p": (0,),
        "echo": (False,),
        "best_of": (1,),
    }

    model: str | None = Field(None, description="The model, or an adapter's name.")
    max_tokens: Limit | None = Field(None, description="Cut to the context that is left.")
    max_completion_tokens: Limit | None = Field(None, description="The same as max_tokens.")
    min_tokens: int = Field(0, ge=0, lt=2**31, description="End tokens are banned until then.")
    ignore_eos: bool = Field(False, description="Go on past end tokens.")
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 keep every token.")
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.001, le=1000, description="As in Transformers.")
    logit_bias: dict[str, Bias] = Field({}, max_length=MAX_BIASES, description="By token id.")
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Default: a fresh one.")
    n: Samples = Field(1, description="Samples of each prompt, which is computed once.")
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChatBody(GenerationBody):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class CompletionBody(GenerationBody):
    prompt: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)] = Field(
        description="Text or token ids, or a list of either. It gets no chat template."
    )
    logprobs: Alternatives | None = Field(None, description="Alternatives to report.")
    echo: bool = Field(False, description="Begin each text with its prompt.")
    best_of: Samples | None = Field(None, description="Draw this many, and keep the n likeliest.")
