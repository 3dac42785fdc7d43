"""From the bytes that a client sent to the engine's requests. Every refusal is an ApiError."""

import asyncio
import datetime
import json
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from rowmill.engine.request import Request, new_id
from rowmill.errors import PromptError, RefusedError
from rowmill.models.config import read_config
from rowmill.models.hub import locate
from rowmill.models.kinds import embeds_only
from rowmill.openai import ApiError, Call, Endpoint, encode_prompts
from rowmill.openai.embeddings import EmbeddingBody, EmbeddingCall
from rowmill.options import Options
from rowmill.server.classify import ClassifyBody
from rowmill.server.options import MAX_BODY_BYTES, MAX_N, MAX_SEQUENCES, ServerOptions
from rowmill.server.service import Service
from rowmill.server.systemone import SystemOneBody
from rowmill.server.tokenizing import DetokenizeBody, TokenizeBody
from rowmill.tasks.prompt import PromptTask
from rowmill.tasks.questions.task import SystemOneTask
from rowmill.tasks.task import ModelView
from rowmill.text.prompts import Prompt, PromptEncoder
from rowmill.text.tokenizer import Tokenizer

T = TypeVar("T")

# A short body is read on the event loop, sooner than a thread could wake. Any other might hold
# every stream up, so it goes to a thread, behind a bounded number of bytes.
SHORT_BYTES = 4096
BACKLOG_BYTES = 8 * MAX_BODY_BYTES
# A body with one of these fields goes to a thread however short it is: a schema is slow to check.
_HAS_A_GRAMMAR = re.compile(rb'format"|"tools"|"questions"|"guided_|"structured_outputs"')


def too_large() -> ApiError:
    return ApiError(
        f"The request is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.",
        status=413,
        code="request_too_large",
    )


class Reader:
    def __init__(self, options: ServerOptions, service: Service) -> None:
        folder = locate(options.model, weights=False)
        self.tokenizer = Tokenizer(folder)
        self._vocabulary: int = read_config(folder).get("vocab_size") or self.tokenizer.size
        self._options = options
        self._service = service
        self._threads = ThreadPoolExecutor(2, "rowmill-reader")
        self._backlog = 0

    async def read(self, parse: Callable[[bytes], T], data: bytes) -> T:
        """`parse` is one of the methods below."""
        if len(data) <= SHORT_BYTES and not _HAS_A_GRAMMAR.search(data):
            return parse(data)
        if self._backlog + len(data) > BACKLOG_BYTES:
            message = "Too many large requests are being read. Try again shortly."
            raise ApiError(message, status=429, code="queue_full")
        self._backlog += len(data)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, parse, data)
        finally:
            self._backlog -= len(data)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def generation(
        self, endpoint: Endpoint, model: str | None, data: bytes
    ) -> tuple[Call, list[Request]]:
        """`model` serves if the body names none."""
        call = endpoint.parse(_decoded(data), None)
        if model and not call.model:
            call = replace(call, model=model)
        adapter = self.adapter(call.model)
        if call.sampling.n > MAX_N:
            param = "n" if call.keep > MAX_N else "best_of"
            message = f"{param} is {call.sampling.n}, and the limit is {MAX_N}."
            raise ApiError(message, param=param, code="invalid_value")
        self._check_tokens((entry.token for entry in call.sampling.logit_bias), "logit_bias")
        _check_count(call.prompts, call.param)
        requests = call.requests(self._encoder, self.model.context, adapter)
        self._check_tokens((max(request.prompt) for request in requests), call.param)
        return call, requests

    def tokenization(self, data: bytes) -> dict[str, Any]:
        body = TokenizeBody.read(_decoded(data))
        self.adapter(body.model)
        return body.reply(self._encoder, self.model.context)

    def detokenization(self, data: bytes) -> dict[str, Any]:
        body = DetokenizeBody.read(_decoded(data))
        self.adapter(body.model)
        self._check_tokens(body.tokens, "tokens")
        return body.reply(self.tokenizer)

    def classification(self, data: bytes) -> tuple[ClassifyBody, PromptTask, list[Request]]:
        body = ClassifyBody.read(_decoded(data))
        adapter = self.adapter(body.model)
        task = PromptTask(Options(labels=tuple(body.labels), raw=body.raw))
        try:
            task.open(self.model, datetime.date.today())
        except (PromptError, RefusedError) as error:
            raise ApiError(str(error), param="labels", code="invalid_value") from None
        param = "input" if body.messages is None else "messages"
        _check_count(prompts := body.prompts(), param)
        encoded = encode_prompts(prompts, task.encoder, body.raw, self.model.context, param)
        return body, task, [task.request(ids, 0, adapter) for ids in encoded]

    def embedding(self, model: str | None, data: bytes) -> EmbeddingCall:
        body = EmbeddingBody.read(_decoded(data))
        adapter = self.adapter(model := body.model or model)
        return EmbeddingCall(body, MAX_SEQUENCES, self.model, self._options.shown(model), adapter)

    def decision(self, data: bytes) -> tuple[SystemOneBody, SystemOneTask]:
        return SystemOneBody.with_task(_decoded(data))

    def plain_text(self, data: bytes) -> tuple[str, Request]:
        """A request over TCP: its text, and what continues it."""
        try:
            text = data.decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise ApiError(f"The request is not UTF-8: see byte {error.start:,}.") from None
        if not text:
            raise ApiError("The prompt is empty.")
        (ids,) = encode_prompts([text], self._encoder, True, self.model.context, "prompt")
        return text, Request(new_id(), ids, self._options.tcp_sampling, stream=True)

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model."""
        options = self._options
        if not model or model == options.model or model in options.names:
            return None
        if model in options.adapters:
            return model
        raise ApiError(
            f"The model {model!r:.200} does not exist. "
            f"This server has: {', '.join((*options.names, *options.adapters))}.",
            status=404,
            param="model",
            code="model_not_found",
        )

    def _check_tokens(self, tokens: Iterable[int], param: str) -> None:
        """The engine checks too, but a stream's status may have been sent by then."""
        if (token := max(tokens, default=0)) >= self._vocabulary:
            message = f"{param} holds token {token}, and the last is {self._vocabulary - 1}."
            raise ApiError(message, param=param, code="invalid_value")

    @cached_property
    def model(self) -> ModelView:
        """Made on first use, since the context is known only once a worker has loaded."""
        # Any count of layers lets embeddings through. A worker with no hidden states refuses them.
        return ModelView(self.tokenizer, self._service.context, layers=1)

    @property
    def _encoder(self) -> PromptEncoder:
        if not self.model.writes:
            raise ApiError(str(embeds_only(self._options.names[0])), param="model")
        return self.model.encoder(datetime.date.today(), None)  # templates may print the date


def _check_count(prompts: Sequence[Prompt], param: str) -> None:
    if len(prompts) > MAX_SEQUENCES:
        message = f"There are {len(prompts):,} prompts, and the limit is {MAX_SEQUENCES:,}."
        raise ApiError(message, param=param, code="invalid_value")


def _decoded(data: bytes) -> object:
    try:
        return json.loads(data)
    except RecursionError:
        raise ApiError("The request's body is nested too deeply.", code="invalid_json") from None
    except UnicodeDecodeError as error:
        message = f"The request's body is not UTF-8: see byte {error.start:,}."
        raise ApiError(message, code="invalid_json") from None
    except ValueError as error:
        message = f"The request's body is not valid JSON: {error}."
        raise ApiError(message, code="invalid_json") from None
