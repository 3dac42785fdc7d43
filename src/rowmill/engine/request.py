"""What goes into an engine, and what comes out."""

import itertools
from dataclasses import dataclass, field
from typing import Literal

from rowmill.backends.choice import Choice
from rowmill.checks import check_integer, check_number
from rowmill.errors import RefusedError
from rowmill.values import row_value

MAX_SAMPLES = 1024
MAX_LOGPROBS = 100
MAX_LABEL_BIAS = 1_000_000
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

FinishReason = Literal["stop", "length", "error"]

new_id = itertools.count().__next__  # for a Request; never the same twice in one process


@dataclass(frozen=True, slots=True)
class TokenBias:
    token: int
    bias: float


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to generate. Making one checks it."""

    max_new_tokens: int = 256  # cut to the context that is left; 0 only with `prompt_logprobs`
    min_new_tokens: int = 0  # end tokens are banned until then
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0  # on the prompt and the output, as in Transformers
    presence_penalty: float = 0.0  # on the output alone, as in OpenAI's API
    frequency_penalty: float = 0.0
    logit_bias: tuple[TokenBias, ...] = ()
    stop: tuple[str, ...] = ()
    seed: int = 0
    n: int = 1
    logprobs: int | None = None  # alternatives to report for each token
    ignore_eos: bool = False
    schema: str | None = None  # a JSON Schema, as JSON
    min_p: float = 0.0  # applies after the temperature, and before top-k and top-p
    # If given, the schema applies only once the model has written these tokens. An end token
    # before them does not end the sample: they are written next, and then the schema applies.
    thinking_end: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 0)
        check_integer("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        check_integer("top_k", self.top_k, 0)
        check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        check_integer("n", self.n, 1, MAX_SAMPLES)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        check_number("temperature", self.temperature, 0, 1000)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        for entry in self.logit_bias:
            check_integer("a token in logit_bias", entry.token, 0)
            check_number("logit_bias", entry.bias, -100, 100)
        if not isinstance(self.stop, tuple) or len(self.stop) > MAX_STOPS:
            raise RefusedError(f"stop must be a list of at most {MAX_STOPS} strings.")
        if not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in self.stop):
            raise RefusedError(f"Each stop must be a string of 1 to {MAX_STOP_LENGTH} characters.")


@dataclass(frozen=True, slots=True)
class Pooling:
    """Asks for hidden states: each layer's mean over prompt[start:stop], and its last token's.

    Only the tokens before `start` can be shared with other prompts.
    """

    layers: tuple[int, ...]  # layer k is the residual stream after k layers, before any norm
    start: int = 0
    stop: int | None = None  # for an encoder, whose states depend on the later tokens too


@row_value
class Request:
    id: int  # unique among the requests that the engine has
    prompt: tuple[int, ...]
    sampling: Sampling = Sampling()
    labels: tuple[tuple[int, ...], ...] = ()  # if any, they are scored and nothing is generated
    row: int = 0  # with the seed and the sample's index, picks the random stream
    adapter: str | None = None  # one of EngineSettings.adapters
    stream: bool = False  # also report a Delta for each token
    hold: bool = False  # keep the prompt's pages after the Result, until `abort`
    started: tuple[Choice, ...] = ()  # each sample's first token, if another engine chose it
    drawn: int = 0  # tokens at the prompt's end that earlier requests drew from the random stream
    pooling: Pooling | None = None  # if given, nothing is generated
    label_bias: tuple[float, ...] = ()  # added to each label's log-probability, if given
    exact_labels: bool = False  # prune no label, and report Result.label_mass
    prompt_logprobs: int | None = None  # alternatives to report for each token of the prompt
    client: int = 0  # a server shares its steps equally between clients

    @property
    def generates(self) -> bool:
        return not self.labels and self.pooling is None


@row_value
class Delta:
    """One new token of a streamed request. A sample's texts add up to its final text."""

    id: int
    sample: int
    text: str
    choice: Choice
    finish_reason: FinishReason | None


@dataclass(frozen=True, slots=True)
class Sample:
    text: str  # without the end token or the stop string
    token_ids: tuple[int, ...]  # with them
    logprob: float  # the mean over its tokens
    finish_reason: FinishReason
    logprobs: tuple[Choice, ...] | None = None  # one a token, if Sampling.logprobs asked
    thoughts: str = field(default="", repr=False)  # from an endpoint, which sends them apart


@row_value
class Result:
    """A request's last event. Every request that is not aborted gets exactly one."""

    id: int
    prompt_tokens: int
    computed_prompt_tokens: int = 0  # above prompt_tokens if samples or preemption repeated any
    cached_prompt_tokens: int = 0
    samples: tuple[Sample, ...] = ()
    label_probs: tuple[float, ...] = ()  # in the order of Request.labels
    error: str | None = None
    decode_seconds: float = field(default=0.0, compare=False)  # since its first token
    states: bytes = field(default=b"", repr=False)  # for Request.pooling: see `unpack_states`
    # The logarithms of label_probs, always finite. Below that of scoring.PRUNING_ERROR they may be
    # estimates, unless the request is exact.
    label_scores: tuple[float, ...] = ()
    label_mass: float | None = None  # the labels' total probability, before any bias
    prompt_logprobs: tuple[Choice, ...] = ()  # one for each token after the first, if asked for
    # From an endpoint, which lists no token ids, and may give no probabilities.
    unlisted_output_tokens: int = 0
    chosen_label: int | None = None  # in place of label_probs


Event = Delta | Result


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Gauges of this moment, then counters since the engine started."""

    waiting: int = 0  # sequences; a request has one for each sample
    running: int = 0
    held_pages: int = 0  # in use by a sequence or a hold
    idle_pages: int = 0  # kept for reuse, and evicted when needed
    total_pages: int = 0
    last_batch: int = 0  # sequences in the latest step
    steps: int = 0
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    prefill_seconds: float = 0.0  # in steps that computed any prompt token
    decode_seconds: float = 0.0
