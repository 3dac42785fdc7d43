"""An OpenAI Batch file: each line is a request with its own settings, and gets a response."""

import calendar
import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Request, Result, check_integer
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.protocol import RowCodec
from rowmill.formats.output import Writer
from rowmill.formats.row import Row
from rowmill.formats.values import json_text
from rowmill.jobs.answers import Answer, counted
from rowmill.jobs.codec import open_encoder
from rowmill.jobs.options import SAMPLING, Options, flag
from rowmill.jobs.queue import Payload
from rowmill.models.digest import text_digest
from rowmill.openai import ApiError, Call, Reply, encode_prompts, parse_call

CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"
MAX_PROMPTS = 2048  # in one line
_PER_LINE = ("system", "raw", "label_mode", "label_field", "max_input_tokens", "pick", *SAMPLING)


class BatchTask:
    """A Task. The journal keeps a line's `response` and `error`."""

    needs: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()

    def __init__(self, options: Options, name: str) -> None:
        for setting in options.given(*_PER_LINE, "output_prefix").keys() - {"seed"}:
            raise RefusedError(
                f"{name} is an OpenAI Batch file, whose lines carry their own settings. "
                f"Leave out {flag(setting)}."
            )
        self._seed = options.seed or 0
        check_integer("seed", self._seed, -(2**63), 2**64 - 1)
        self._model = "mock" if options.mock else options.engine_settings().model

    def settings(self) -> dict[str, Any]:
        return {"seed": self._seed} if self._seed else {}

    def codec(self, date: datetime.date) -> RowCodec:
        return BatchCodec(self._model, self._seed, date)

    def payload(self, row: Row) -> Payload:
        """The prompt comes first, so that sorting brings shared prefixes together."""
        if row.problem is not None:
            raise PromptError(row.problem)
        line = row.fields
        if line.get("custom_id") in (None, ""):
            raise PromptError('It has no "custom_id".')
        if str(line.get("method", "POST")).upper() != "POST":
            raise PromptError(f"Its method is {line['method']!r:.40}, and only POST is served.")
        if not isinstance(line.get("body"), dict):
            raise PromptError('Its "body" is missing, or is not a JSON object.')
        body = dict(line["body"])
        url = line.get("url", CHAT if "messages" in body else COMPLETION)
        if url not in (CHAT, COMPLETION):
            raise PromptError(f"Its url is {url!r:.80}. Use {CHAT} or {COMPLETION}.")
        first = {key: body.pop(key) for key in ("messages", "prompt") if key in body}
        payload = (url, json_text(first | body))
        _call(payload, seed=0)
        return payload

    def failure(self, message: str) -> dict[str, Any]:
        return {"response": None, "error": {"code": "invalid_request", "message": message}}

    def settle(self, answer: Answer) -> Answer:
        return answer

    def write(self, writer: Writer, index: int, row: Row, fields: Mapping[str, Any]) -> None:
        line = {"id": f"batch_req_{index}", "custom_id": row.fields.get("custom_id"), **fields}
        if row.problem is not None:
            line["input"] = row.fields
        writer.write(line, {})


def _call(payload: Payload, seed: int) -> Call:
    url, body = payload
    try:
        call = parse_call(json.loads(body), chat=url == CHAT, seed=seed)
    except ValueError as error:
        raise ApiError(f"The body cannot be read: {error}.") from error
    if call.stream:
        raise ApiError("A batch cannot be streamed. Leave out stream.", param="stream")
    if len(call.prompts) > MAX_PROMPTS:
        raise ApiError(f"A line may have at most {MAX_PROMPTS:,} prompts.", param="prompt")
    return call


class BatchCodec:
    """A RowCodec. Of the clock, a response knows only the job's date, so that a rerun is equal."""

    def __init__(self, model: str, seed: int, date: datetime.date) -> None:
        self._model = model
        self._seed = seed
        self._date = date
        self._created = calendar.timegm(date.timetuple())
        self._calls: dict[int, Call | ApiError] = {}
        self._keys: dict[int, str] = {}

    def open(self, engine: Stepper) -> None:
        self._encoder = open_encoder(engine, self._date, None)
        self._context = engine.context

    def requests(self, index: int, row: Payload, ids: Iterator[int]) -> Sequence[Request]:
        self._keys[index] = text_digest(str(index), ascii(row))[:24]
        try:
            call = _call(row, seed=int(text_digest(str(self._seed), str(index))[:15], 16))
            prompts = encode_prompts(
                call.prompts,
                self._encoder,
                raw=not call.chat,
                context=self._context,
                param="messages" if call.chat else "prompt",
            )
        except ApiError as error:
            self._calls[index] = error
            raise
        self._calls[index] = call
        return [
            Request(next(ids), prompt, call.sampling_within(self._context - len(prompt)), row=at)
            for at, prompt in enumerate(prompts)
        ]

    def answer(self, index: int, results: Sequence[Result]) -> Answer:
        key = self._keys.pop(index)
        status, error = 200, None
        try:
            body = self._body(self._calls.pop(index), results, key)
        except ApiError as failure:
            status, body = failure.status, failure.body()
            error = {"code": failure.code or "invalid_request", "message": str(failure)}
        response = {"status_code": status, "request_id": f"req_{key}", "body": body}
        return counted({"response": response, "error": error}, results)

    def _body(self, call: Call | ApiError, results: Sequence[Result], key: str) -> dict[str, Any]:
        if isinstance(call, ApiError):
            raise call
        tokenizer = self._encoder.tokenizer
        reply = Reply(call, tokenizer, model=self._model, key=key, created=self._created)
        # What was cached depends on a line's neighbours and on the number of workers.
        return reply.whole([replace(result, cached_prompt_tokens=0) for result in results])
