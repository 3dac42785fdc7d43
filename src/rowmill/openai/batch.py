"""An OpenAI Batch file: each line is a request with its own settings, and gets a response."""

import calendar
import datetime
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rowmill.declarations import flag
from rowmill.engine.request import Result, new_id
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.executor import to_json
from rowmill.executors.mock_json import example
from rowmill.formats.output import Writer
from rowmill.formats.row import Row
from rowmill.formats.values import json_text
from rowmill.models.digest import text_digest
from rowmill.models.hub import plain_name
from rowmill.models.kinds import embeds_only
from rowmill.openai import ENDPOINTS, ApiError, Call, Reply
from rowmill.openai.embeddings import EMBEDDINGS, EmbeddingBody, EmbeddingCall
from rowmill.openai.endpoints import CHAT, COMPLETION, RESPONSE
from rowmill.openai.remote.view import Forwarded
from rowmill.options import Options, group
from rowmill.tasks.task import Fields, ModelView, Reusable, Task, Work

log = logging.getLogger(__name__)

MAX_PROMPTS = 2048  # in one line
MAX_REMEMBERED_IDS = 1_000_000  # to find repeats among, at some 70 bytes each
SHOWN_REPEATS = 5
_URLS = {"messages": CHAT, "prompt": COMPLETION, "input": RESPONSE}  # for a line that names none

# Its url, and its body as JSON. A plain tuple, since ids and --reuse keys are made from its repr.
Line = tuple[str, str]


class BatchTask(Task):
    """A response's `created` is the start of the job's date, so that a rerun writes the same."""

    def __init__(self, options: Options, name: str) -> None:
        super().__init__(fields=("response", "error"))
        for setting in options.given(*group("task", "generation", "embedding"), "output_prefix"):
            if setting != "seed":
                raise RefusedError(
                    f"{name} is an OpenAI Batch file, whose lines carry their own settings. "
                    f"Leave out {flag(setting)}."
                )
        self._seed = options.sampling().seed
        self._model = "mock" if options.mock else plain_name(options.model)
        self._mock = options.mock
        self._forwards = options.url is not None  # the server then checks each body
        if self._forwards and "seed" in options.named:
            raise RefusedError(f"The lines of {name} go to --url as they are. Leave out --seed.")

    def item(self, fields: Mapping[str, Any], keys: Sequence[str]) -> Line:
        """The prompt is put first in the body, so that sorting brings shared prefixes together."""
        if fields.get("custom_id") in (None, ""):
            raise PromptError('It has no "custom_id".')
        if str(fields.get("method", "POST")).upper() != "POST":
            raise PromptError(f"Its method is {fields['method']!r:.40}, and only POST is served.")
        if not isinstance(fields.get("body"), dict):
            raise PromptError('Its "body" is missing, or is not a JSON object.')
        body = dict(fields["body"])
        url = fields.get("url", next((_URLS[key] for key in _URLS if key in body), COMPLETION))
        if url == EMBEDDINGS:
            if not self._forwards:
                EmbeddingBody.read(body).inputs(MAX_PROMPTS)
            return url, json_text(body)
        if not isinstance(url, str) or url not in ENDPOINTS:
            known = ", ".join([*ENDPOINTS, EMBEDDINGS])
            raise PromptError(f"Its url is {url!r:.80}. Use one of: {known}.")
        first = {key: body.pop(key) for key in ("instructions", *_URLS) if key in body}
        item = (url, json_text(first | body))
        if body.get("stream") is True:
            raise ApiError("A batch cannot be streamed. Leave out stream.", param="stream")
        if not self._forwards:
            _call(item, seed=0)
        return item

    def open(self, model: ModelView, date: datetime.date) -> None:
        self._view = model
        self._encoder = model.encoder(date, None) if model.writes else None
        self._created = calendar.timegm(date.timetuple())

    def encode(self, item: Line, row: int) -> Work:
        (url, text), key = item, _key(item, row)
        if self._forwards:
            forwarded = Forwarded(new_id(), (), path=url.removeprefix("/v1"), body=text)
            return Work([forwarded], (key, None))
        try:
            if url == EMBEDDINGS:
                body = EmbeddingBody.read(json.loads(text))
                embedding = EmbeddingCall(body, MAX_PROMPTS, self._view, self._model, None)
                return Work(embedding.requests, (key, embedding))
            if self._encoder is None:
                raise ApiError(str(embeds_only(self._model)), param="model")
            call = _call(item, seed=int(text_digest(str(self._seed), str(row))[:15], 16))
            asked = _for_the_mock(call) if self._mock else call
            requests = asked.requests(self._encoder, self._view.context)
        except ApiError as error:
            return Work([], (key, error))
        tokenizer, kind = self._encoder.tokenizer, ENDPOINTS[url].reply
        reply = kind(call, requests, tokenizer, model=self._model, key=key, created=self._created)
        return Work(requests, (key, reply))

    def finish(
        self, state: tuple[str, Reply | EmbeddingCall | ApiError | None], results: Sequence[Result]
    ) -> Fields:
        """`state` has the line's key, and what answers it: None for a line that was forwarded."""
        (key, reply), status, error = state, 200, None
        if reply is None:
            return _relayed(results[0], key)
        try:
            if isinstance(reply, ApiError):
                raise reply
            # What was cached depends on a line's neighbours and on the number of workers.
            body = reply.whole([replace(result, cached_prompt_tokens=0) for result in results])
        except ApiError as failure:
            status, body = failure.status, failure.body()
            error = {"code": failure.code or "invalid_request", "message": str(failure)}
        return {"response": _response(key, status, body), "error": error}

    def failure(self, message: str) -> Fields:
        return {"response": None, "error": {"code": "invalid_request", "message": message}}

    def parts(self) -> Sequence[Reusable]:
        return [Reusable(("batch", self._model))]

    def content(self, item: Line, row: int) -> str:
        """A line that samples with no seed of its own gets one from the job's and its row."""
        url, text = item
        body = json.loads(text)
        fixed = url == EMBEDDINGS or body.get("temperature") == 0 or body.get("seed") is not None
        return ascii((item, None if fixed else (self._seed, row)))

    def joined(self, answers: Sequence[str], item: Line, row: int, date: datetime.date) -> str:
        """Each line has ids of its own, and the job's date."""
        if (response := json.loads(answers[0])["response"]) is None:
            return answers[0]
        other = response["request_id"].removeprefix("req_")
        fields = json.loads(answers[0].replace(other, _key(item, row)))
        body = fields["response"]["body"]
        created = calendar.timegm(date.timetuple())
        if not self._forwards:
            body |= {name: created for name in ("created", "created_at") if name in body}
        return to_json(fields)


class LineWriter:
    """Writes one job's lines, and warns of a `custom_id` that it has seen before."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._repeats = 0

    def __call__(self, writer: Writer, index: int, row: Row, fields: Fields) -> None:
        custom_id = row.fields.get("custom_id")
        line = {"id": f"batch_req_{index}", "custom_id": custom_id, **fields}
        if line["response"] is not None:
            # At OpenAI only a line with no response has `error`. Ours made the row count as failed.
            line["error"] = None
        if row.problem is not None:
            line["input"] = row.fields
        if custom_id not in (None, ""):
            self._note(repr(custom_id), row.line)
        writer.write(line, {})

    def _note(self, custom_id: str, line: int) -> None:
        if hash(custom_id) in self._seen:
            self._repeats += 1
            if self._repeats <= SHOWN_REPEATS:
                log.warning(
                    "Line %d repeats the custom_id %.80s. Each is answered, in order.%s",
                    line,
                    custom_id,
                    " Further repeats are not reported." * (self._repeats == SHOWN_REPEATS),
                )
        elif len(self._seen) < MAX_REMEMBERED_IDS:
            self._seen.add(hash(custom_id))


def _relayed(result: Result, key: str) -> Fields:
    if result.error is not None:
        return {"response": None, "error": {"code": "no_response", "message": result.error}}
    status, body, fault = json.loads(result.samples[0].text)
    error = {"code": "failed", "message": fault} if fault else None
    return {"response": _response(key, status, body), "error": error}


def _response(key: str, status: int, body: object) -> Fields:
    return {"status_code": status, "request_id": f"req_{key}", "body": body}


def _key(item: Line, row: int) -> str:
    return text_digest(str(row), ascii(item))[:24]


def _call(item: Line, seed: int) -> Call:
    url, body = item
    try:
        call = ENDPOINTS[url].parse(json.loads(body), seed)
    except ValueError as error:
        raise ApiError(f"The body cannot be read: {error}.") from error
    if len(call.prompts) > MAX_PROMPTS:
        raise ApiError(f"A line may have at most {MAX_PROMPTS:,} prompts.", param="prompt")
    return call


def _for_the_mock(call: Call) -> Call:
    """The mock follows only a JSON Schema. So it is given one whose placeholder is a call."""
    if call.scores_prompt:
        raise ApiError("--mock cannot score a prompt. Use a model.", param="echo")
    if call.constraint and call.constraint.schema.startswith("["):  # a choice or a regex
        param = call.constraint.param
        raise ApiError(f"--mock cannot follow {param}. Use a model.", param=param)
    if call.toolbox is not None and call.toolbox.required:
        tool = call.toolbox.allowed[0]
        made = {"name": tool.name, "arguments": example(json.loads(tool.schema))}
        call = replace(call, sampling=replace(call.sampling, schema=json.dumps({"const": made})))
    return replace(call, toolbox=None)
