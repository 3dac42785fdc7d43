"""From a request body to prompts and a Sampling."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rowmill.engine.request import Request, Sampling, TokenBias, new_id
from rowmill.errors import PromptError, RefusedError
from rowmill.openai.bodies import ChatBody, CompletionBody, GenerationBody
from rowmill.openai.failures import ApiError
from rowmill.text.prompts import Prompt, PromptEncoder

COMPLETION_TOKENS = 16  # OpenAI's default; a chat may fill the context
UNLIMITED = 2**31 - 1

# Text this much longer than the context is refused unread: tokenising megabytes takes seconds.
CHARACTERS_A_TOKEN = 32
ALWAYS_READ = 1 << 17


@dataclass(frozen=True, slots=True)
class Call:
    """A checked request body."""

    chat: bool
    model: str | None
    prompts: tuple[Prompt, ...]  # a chat has one; prompt i becomes a Request with row=i
    sampling: Sampling
    keep: int  # choices for each prompt: under sampling.n only with best_of
    stream: bool = False
    include_usage: bool = False
    echo: bool = False

    def requests(
        self, encoder: PromptEncoder, context: int, adapter: str | None = None
    ) -> list[Request]:
        """One for each prompt, with its limits cut to the context that is left."""
        param = "messages" if self.chat else "prompt"
        prompts = encode_prompts(self.prompts, encoder, not self.chat, context, param)
        requests = []
        for row, ids in enumerate(prompts):
            most = min(self.sampling.max_new_tokens, context - len(ids))
            least = min(self.sampling.min_new_tokens, most)
            sampling = replace(self.sampling, max_new_tokens=most, min_new_tokens=least)
            requests.append(Request(new_id(), ids, sampling, (), row, adapter, self.stream))
        return requests


def parse_call(data: object, *, chat: bool, seed: int | None = None) -> Call:
    """Check a decoded body, or raise ApiError. `seed` replaces a fresh one, if it gives none."""
    if chat:
        return _chat_call(ChatBody.read(data), seed)
    return _completion_call(CompletionBody.read(data), seed)


def _chat_call(body: ChatBody, seed: int | None) -> Call:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    return Call(
        chat=True,
        model=body.model,
        prompts=([message.plain() for message in body.messages],),
        sampling=_sampling(body, seed, usual_limit=UNLIMITED, n=body.n, logprobs=logprobs),
        keep=body.n,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
    )


def _completion_call(body: CompletionBody, seed: int | None) -> Call:
    drawn = body.best_of or body.n
    if drawn < body.n:
        raise ApiError(f"best_of is {drawn}, which is less than n, {body.n}.", param="best_of")
    if drawn > body.n and body.stream:
        raise ApiError("best_of cannot be streamed: the best is known last.", param="best_of")
    if body.echo and body.logprobs is not None:
        message = "echo with logprobs is not supported: a prompt's tokens are not scored."
        raise ApiError(message, param="echo", code="unsupported_parameter")
    given: Any = body.prompt
    if given == []:
        raise ApiError("The prompt is an empty list.", param="prompt")
    single = isinstance(given, str) or isinstance(given[0], int)
    return Call(
        chat=False,
        model=body.model,
        prompts=(given,) if single else tuple(given),
        sampling=_sampling(
            body, seed, usual_limit=COMPLETION_TOKENS, n=drawn, logprobs=body.logprobs
        ),
        keep=body.n,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        echo=body.echo,
    )


def _sampling(
    body: GenerationBody, seed: int | None, *, usual_limit: int, n: int, logprobs: int | None
) -> Sampling:
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        message = "max_tokens and max_completion_tokens differ. Give one of them."
        raise ApiError(message, param="max_tokens")
    limit = body.max_tokens or body.max_completion_tokens or max(usual_limit, body.min_tokens)
    if body.min_tokens > limit:
        message = f"min_tokens is {body.min_tokens}, which is more than max_tokens, {limit}."
        raise ApiError(message, param="min_tokens")
    if body.seed is not None:
        seed = body.seed
    try:
        return Sampling(
            max_new_tokens=limit,
            min_new_tokens=body.min_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=max(body.top_k, 0),
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=_biases(body.logit_bias),
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
            seed=secrets.randbits(63) if seed is None else seed,
            n=n,
            logprobs=logprobs,
            ignore_eos=body.ignore_eos,
            schema=_schema(body),
        )
    except RefusedError as error:
        raise ApiError(str(error), code="invalid_value") from None


def _biases(given: dict[str, float]) -> tuple[TokenBias, ...]:
    for key in given:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            message = f"The keys of logit_bias are token ids, and {key!r:.60} is not one."
            raise ApiError(message, param="logit_bias", code="invalid_value")
    by_token = {int(key): bias for key, bias in given.items()}
    return tuple(TokenBias(token, bias) for token, bias in by_token.items())


def _schema(body: GenerationBody) -> str | None:
    wanted = body.response_format
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = (
            'response_format has a json_schema when, and only when, its type is "json_schema".'
        )
        raise ApiError(message, param="response_format")
    if wanted.type == "text":
        return None
    for name in ("min_tokens", "ignore_eos"):
        if getattr(body, name):
            message = f"{name} is not supported with response_format: JSON ends when it is whole."
            raise ApiError(message, param=name, code="unsupported_parameter")
    from rowmill.text.schema import schema_text

    try:
        return schema_text(wanted.json_schema.content if wanted.json_schema else {"type": "object"})
    except RefusedError as error:
        message = f"Invalid response_format: {error}"
        raise ApiError(message, param="response_format", code="invalid_value") from None


def encode_prompts(
    prompts: Sequence[Prompt], encoder: PromptEncoder, raw: bool, context: int, param: str
) -> tuple[tuple[int, ...], ...]:
    """Each prompt's tokens, leaving room for one more. Otherwise an ApiError that names `param`."""
    encoded = []
    for prompt in prompts:
        if (size := _characters(prompt)) > max(ALWAYS_READ, CHARACTERS_A_TOKEN * context):
            raise _too_long(f"{size:,} characters", context, param)
        try:
            ids = tuple(encoder.encode(prompt, raw=raw).ids)
        except (PromptError, RefusedError) as error:
            raise ApiError(str(error), param=param) from None
        if not ids:
            raise ApiError("The prompt is empty.", param=param)
        if len(ids) >= context:
            raise _too_long(f"{len(ids):,} tokens", context, param)
        encoded.append(ids)
    return tuple(encoded)


def _characters(prompt: Prompt) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(item["content"]) for item in prompt if isinstance(item, dict))


def _too_long(size: str, context: int, param: str) -> ApiError:
    return ApiError(
        f"The prompt has {size}, and the model's maximum context length is {context:,} tokens, "
        "output included. Shorten the prompt.",
        param=param,
        code="context_length_exceeded",
    )
