"""What is read of an endpoint's replies. Anything else in them is ignored."""

import re
from typing import Annotated, Self

from pydantic import AliasChoices, AliasPath, BaseModel, Field, model_validator

_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)|\s*<think>(.*)", re.DOTALL)

Byte = Annotated[int, Field(ge=0, le=255)]
Float32 = Annotated[float, Field(gt=-3.4e38, lt=3.4e38)]


class ListedModel(BaseModel):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None  # llama.cpp's
    context: int | None = Field(  # vLLM's and ours, or llama.cpp's
        None, validation_alias=AliasChoices("max_model_len", AliasPath("meta", "n_ctx"))
    )


class ModelList(BaseModel):
    data: list[ListedModel] | None = None


class CachedTokens(BaseModel):
    cached_tokens: int | None = None


class TokenCounts(BaseModel):
    prompt_tokens: int | None = Field(
        None, validation_alias=AliasChoices("prompt_tokens", "input_tokens")
    )
    completion_tokens: int | None = Field(
        None, validation_alias=AliasChoices("completion_tokens", "output_tokens")
    )
    prompt_tokens_details: CachedTokens | None = None


class Counted(BaseModel):
    usage: TokenCounts | None = None


class ScoredToken(BaseModel):
    token: str
    logprob: float | None = None  # llama.cpp's minus infinity is null
    utf8: Annotated[list[Byte] | None, Field(validation_alias="bytes")] = None
    top_logprobs: list["ScoredToken"] | None = None

    @property
    def spelling(self) -> bytes:
        return bytes(self.utf8) if self.utf8 else self.token.encode(errors="replace")


class TokenScores(BaseModel):
    """A chat's are in `content`, and a completion's in the three lists."""

    content: list[ScoredToken] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def listed(self) -> list[ScoredToken]:
        columns = (self.tokens or (), self.token_logprobs or (), self.top_logprobs or ())
        return self.content or [
            ScoredToken(
                token=token,
                logprob=logprob,
                top_logprobs=[ScoredToken(token=t, logprob=p) for t, p in (others or {}).items()],
            )
            for token, logprob, others in zip(*columns, strict=False)
        ]


class ContentPart(BaseModel):
    text: str = ""


class Said(BaseModel):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Written(BaseModel):
    message: Said | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: TokenScores | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.message is None and self.text is None) or self.finish_reason in ("error", "abort"):
            raise ValueError("it has no output")
        return self

    @property
    def tokens(self) -> list[ScoredToken]:
        return self.logprobs.listed() if self.logprobs else []

    @property
    def refusal(self) -> str | None:
        filtered = "its content filter" if self.finish_reason == "content_filter" else None
        return (self.message.refusal if self.message else None) or filtered

    def parts(self, find_thoughts: bool) -> tuple[str, str]:
        """The thoughts and the content. Some servers leave the first inside the second."""
        if (said := self.message) is None:
            return "", self.text or ""
        given = said.content or ""
        content = given if isinstance(given, str) else "".join(part.text for part in given)
        thoughts = said.reasoning_content or said.reasoning or ""
        if find_thoughts and not thoughts and (found := _THOUGHT.fullmatch(content)):
            thoughts, content = found[1] or found[3] or "", found[2] or ""
        return thoughts.strip(), content


class Generated(Counted):
    choices: list[Written] = Field(min_length=1)


class ListedVector(BaseModel):
    index: int = 0
    embedding: list[Float32] = Field(min_length=1)


class VectorList(Counted):
    data: list[ListedVector] = Field(min_length=1)
