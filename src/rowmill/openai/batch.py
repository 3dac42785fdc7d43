"""An OpenAI Batch file: each line is a request with its own settings, and gets a response."""

import calendar
import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rowmill.declarations import flag
from rowmill.engine.request import Result
from rowmill.errors import PromptError, RefusedError
from rowmill.formats.output import Writer
from rowmill.formats.row import Row
from rowmill.formats.values import json_text
from rowmill.models.digest import text_digest
from rowmill.openai import ApiError, Call, Reply, parse_call
from rowmill.options import Options, group
from rowmill.tasks.task import Fields, ModelView, Task, Work

CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"
MAX_PROMPTS = 2048  # in one line

Line = tuple[str, str]  # its url, and its body as JSON


class BatchTask(Task):
    """Of the clock, a response knows only the job's date, so that a rerun is equal."""

    def __init__(self, options: Options, name: str) -> None:
        super().__init__(fields=("response", "error"))
        for setting in options.given(*group("task", "generation"), "output_prefix"):
            if setting != "seed":
                raise RefusedError(
                    f"{name} is an OpenAI Batch file, whose lines carry their own settings. "
                    f"Leave out {flag(setting)}."
                )
        self._seed = options.sampling().seed
        self._model = "mock" if options.mock else options.model

    def item(self, fields: Mapping[str, Any], keys: Sequence[str]) -> Line:
        """The prompt comes first, so that sorting brings shared prefixes together."""
        if fields.get("custom_id") in (None, ""):
            raise PromptError('It has no "custom_id".')
        if str(fields.get("method", "POST")).upper() != "POST":
            raise PromptError(f"Its method is {fields['method']!r:.40}, and only POST is served.")
        if not isinstance(fields.get("body"), dict):
            raise PromptError('Its "body" is missing, or is not a JSON object.')
        body = dict(fields["body"])
        url = fields.get("url", CHAT if "messages" in body else COMPLETION)
        if url not in (CHAT, COMPLETION):
            raise PromptError(f"Its url is {url!r:.80}. Use {CHAT} or {COMPLETION}.")
        first = {key: body.pop(key) for key in ("messages", "prompt") if key in body}
        item = (url, json_text(first | body))
        _call(item, seed=0)
        return item

    def open(self, model: ModelView, date: datetime.date) -> None:
        self._encoder = model.encoder(date, None)
        self._context = model.context
        self._created = calendar.timegm(date.timetuple())

    def encode(self, item: Line, row: int) -> Work:
        key = text_digest(str(row), ascii(item))[:24]
        try:
            call = _call(item, seed=int(text_digest(str(self._seed), str(row))[:15], 16))
            return Work(call.requests(self._encoder, self._context), (key, call))
        except ApiError as error:
            return Work([], (key, error))

    def finish(self, state: tuple[str, Call | ApiError], results: Sequence[Result]) -> Fields:
        (key, call), status, error = state, 200, None
        try:
            if isinstance(call, ApiError):
                raise call
            tokenizer = self._encoder.tokenizer
            reply = Reply(call, tokenizer, model=self._model, key=key, created=self._created)
            # What was cached depends on a line's neighbours and on the number of workers.
            body = reply.whole([replace(result, cached_prompt_tokens=0) for result in results])
        except ApiError as failure:
            status, body = failure.status, failure.body()
            error = {"code": failure.code or "invalid_request", "message": str(failure)}
        response = {"status_code": status, "request_id": f"req_{key}", "body": body}
        return {"response": response, "error": error}

    def failure(self, message: str) -> Fields:
        return {"response": None, "error": {"code": "invalid_request", "message": message}}


def write_line(writer: Writer, index: int, row: Row, fields: Fields) -> None:
    line = {"id": f"batch_req_{index}", "custom_id": row.fields.get("custom_id"), **fields}
    if row.problem is not None:
        line["input"] = row.fields
    writer.write(line, {})


def _call(item: Line, seed: int) -> Call:
    url, body = item
    try:
        call = parse_call(json.loads(body), chat=url == CHAT, seed=seed)
    except ValueError as error:
        raise ApiError(f"The body cannot be read: {error}.") from error
    if call.stream:
        raise ApiError("A batch cannot be streamed. Leave out stream.", param="stream")
    if len(call.prompts) > MAX_PROMPTS:
        raise ApiError(f"A line may have at most {MAX_PROMPTS:,} prompts.", param="prompt")
    return call
