"""From a request body to prompts and a Sampling."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rowmill.engine.request import Request, Sampling, TokenBias, new_id
from rowmill.errors import PromptError, RefusedError
from rowmill.openai.bodies import ChatBody, CompletionBody, GenerationBody
from rowmill.openai.constraints import OutputRule, constraint_of, toolbox_of
from rowmill.openai.failures import ApiError
from rowmill.text.prompts import Prompt, PromptEncoder
from rowmill.text.thoughts import thinking_after
from rowmill.text.tokenizer import Tokenizer
from rowmill.text.tools import Toolbox, call_format, conversation_for

COMPLETION_TOKENS = 16  # OpenAI's default; a chat may fill the context
UNLIMITED = 2**31 - 1
MAX_PROMPT_SCORES = 2**21  # in one reply, at some 40 bytes each

# Text this much longer than the context is refused unread: tokenising megabytes takes seconds.
CHARACTERS_A_TOKEN = 32
ALWAYS_READ = 1 << 17


@dataclass(frozen=True, slots=True)
class Call:
    """A checked request body."""

    param: str  # the field that holds the prompts
    model: str | None
    user: str
    prompts: tuple[Prompt, ...]  # a chat has one; prompt i becomes a Request with row=i
    sampling: Sampling  # its schema is the constraint's, before tools and thoughts are allowed for
    keep: int  # choices for each prompt: under sampling.n only with best_of
    constraint: OutputRule | None = None
    toolbox: Toolbox | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the chat template
    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    repeated: Mapping[str, Any] = field(default_factory=dict)  # settings that the reply gives back

    @property
    def chat(self) -> bool:
        return self.param != "prompt"

    def laid_out(self, tokenizer: Tokenizer) -> tuple[Sequence[Prompt], Mapping[str, Any]]:
        """The prompts and the template's variables, with the tools where this model reads them."""
        if not self.chat:
            return self.prompts, {}
        given: Any = self.prompts[0]
        messages, tools = conversation_for(tokenizer, given, self.toolbox)
        return [messages], {**self.variables, **tools}

    @property
    def scores_prompt(self) -> bool:
        return self.echo and (
            self.sampling.logprobs is not None or not self.sampling.max_new_tokens
        )

    def requests(
        self, encoder: PromptEncoder, context: int, adapter: str | None = None
    ) -> list[Request]:
        """One for each prompt, with its limits cut to the context that is left."""
        given, variables = self.laid_out(encoder.tokenizer)
        room = min(1, self.sampling.max_new_tokens)
        prompts = encode_prompts(
            given, encoder, not self.chat, context, self.param, variables, room
        )
        wanted = self._confined(encoder.tokenizer, prompts[0]) if self.chat else self.sampling
        scores = (wanted.logprobs or 0) if self.scores_prompt else None
        stream = self.stream and scores is None
        if scores is not None:
            _check_scores(sum(map(len, prompts)) * self.keep * (scores + 1))
        requests = []
        for row, ids in enumerate(prompts):
            most = min(wanted.max_new_tokens, context - len(ids))
            least = min(wanted.min_new_tokens, most)
            sampling = replace(wanted, max_new_tokens=most, min_new_tokens=least)
            requests.append(
                Request(new_id(), ids, sampling, (), row, adapter, stream, prompt_logprobs=scores)
            )
        return requests

    def _confined(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> Sampling:
        schema = self.sampling.schema
        if self.toolbox is not None:
            try:
                schema = self.toolbox.constraint(call_format(tokenizer), schema)
            except RefusedError as error:
                raise ApiError(str(error), param="tool_choice") from None
        if schema is None:
            return self.sampling
        thinking = thinking_after(tokenizer, prompt)
        schema, thinking_end = thinking.confine(schema) if thinking else (schema, ())
        return replace(self.sampling, schema=schema, thinking_end=thinking_end)


def _check_scores(count: int) -> None:
    if count > MAX_PROMPT_SCORES:
        raise ApiError(
            f"echo would give {count:,} log-probabilities (the prompts' tokens, times n, times one "
            f"more than logprobs), and the limit is {MAX_PROMPT_SCORES:,}. Split the request up.",
            param="echo",
            code="invalid_value",
        )


def chat_call(body: ChatBody, seed: int | None) -> Call:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    constraint = constraint_of(body)
    return Call(
        param="messages",
        model=body.model,
        user=body.user if isinstance(body.user, str) else "",
        prompts=([message.plain() for message in body.messages],),
        sampling=_sampling(
            body, seed, constraint, usual_limit=UNLIMITED, n=body.n, logprobs=logprobs
        ),
        keep=body.n,
        constraint=constraint,
        toolbox=toolbox_of(body),
        variables=_variables(body),
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
    )


def _variables(body: ChatBody) -> dict[str, Any]:
    if "tools" in body.chat_template_kwargs:
        message = "chat_template_kwargs cannot set tools. Give them as the parameter tools."
        raise ApiError(message, param="chat_template_kwargs", code="invalid_value")
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    return {
        "reasoning_effort": effort,
        "enable_thinking": effort != "none",
    } | body.chat_template_kwargs


def completion_call(body: CompletionBody, seed: int | None) -> Call:
    drawn = body.best_of or body.n
    if drawn < body.n:
        raise ApiError(f"best_of is {drawn}, which is less than n, {body.n}.", param="best_of")
    if drawn > body.n and body.stream:
        raise ApiError("best_of cannot be streamed: the best is known last.", param="best_of")
    if body.max_tokens == 0 and not body.echo:
        raise ApiError("max_tokens may be 0 only with echo.", param="max_tokens")
    given: Any = body.prompt
    if given == []:
        raise ApiError("The prompt is an empty list.", param="prompt")
    single = isinstance(given, str) or isinstance(given[0], int)
    constraint = constraint_of(body)
    return Call(
        param="prompt",
        model=body.model,
        user=body.user if isinstance(body.user, str) else "",
        prompts=(given,) if single else tuple(given),
        sampling=_sampling(
            body, seed, constraint, usual_limit=COMPLETION_TOKENS, n=drawn, logprobs=body.logprobs
        ),
        keep=body.n,
        constraint=constraint,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        echo=body.echo,
    )


def _sampling(
    body: GenerationBody,
    seed: int | None,
    constraint: OutputRule | None,
    *,
    usual_limit: int,
    n: int,
    logprobs: int | None,
) -> Sampling:
    limits = {limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None}
    if len(limits) > 1:
        message = "max_tokens and max_completion_tokens differ. Give one of them."
        raise ApiError(message, param="max_tokens")
    limit = limits.pop() if limits else max(usual_limit, body.min_tokens)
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
            min_p=body.min_p,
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
            schema=constraint.schema if constraint else None,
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


def encode_prompts(
    prompts: Sequence[Prompt],
    encoder: PromptEncoder,
    raw: bool,
    context: int,
    param: str,
    variables: Mapping[str, Any] | None = None,
    room: int = 1,
) -> tuple[tuple[int, ...], ...]:
    """Each prompt's tokens, leaving `room` for more. Otherwise an ApiError that names `param`."""
    encoded = []
    for prompt in prompts:
        check_characters(prompt, context, param)
        try:
            ids = tuple(encoder.encode(prompt, raw=raw, variables=variables).ids)
        except (PromptError, RefusedError) as error:
            raise ApiError(str(error), param=param) from None
        if not ids:
            raise ApiError("The prompt is empty.", param=param)
        if len(ids) + room > context:
            raise _too_long(f"{len(ids):,} tokens", context, param)
        encoded.append(ids)
    return tuple(encoded)


def check_characters(prompt: Prompt, context: int, param: str) -> None:
    if isinstance(prompt, str):
        size = len(prompt)
    else:
        size = sum(len(item["content"]) for item in prompt if isinstance(item, dict))
    if size > max(ALWAYS_READ, CHARACTERS_A_TOKEN * context):
        raise _too_long(f"{size:,} characters", context, param)


def _too_long(size: str, context: int, param: str) -> ApiError:
    return ApiError(
        f"The prompt has {size}, and the model's maximum context length is {context:,} tokens, "
        "output included. Shorten the prompt.",
        param=param,
        code="context_length_exceeded",
    )
