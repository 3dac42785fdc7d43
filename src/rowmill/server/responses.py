"""How an answer goes out over HTTP: as JSON, or as server-sent events."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Send

from rowmill.openai import ApiError, Reply
from rowmill.server.admission import RequestGroup, client_left

# A stream's status waits this long for its first token, so an early failure sets the status.
STATUS_SECONDS = 1.0
MOST_DELTAS = 256  # in one write: a client that is catching up must not block the others
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}

# ASCII alone: some clients split lines at U+2028, and an error may quote a lone surrogate.
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: object, status: int = 200) -> Response:
    return Response(_dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status)


@contextmanager
def watching(group: RequestGroup, receive: Receive) -> Iterator[None]:
    """Fail the group as soon as its client leaves, even if there is nothing to write yet."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        group.fail(client_left())

    task = asyncio.create_task(watch())
    try:
        yield
    finally:
        task.cancel()


async def stream(group: RequestGroup, reply: Reply, send: Send) -> int:
    """Returns the status to count. Raises ApiError only if nothing has been sent."""
    with suppress(TimeoutError):
        async with asyncio.timeout(STATUS_SECONDS):
            await group.wait_for_deltas()
    if group.error is not None:
        raise group.error
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while True:
        await group.wait_for_deltas()
        deltas = group.take_deltas(MOST_DELTAS)
        chunks = [chunk for position, delta in deltas for chunk in reply.chunks(position, delta)]
        behind = len(deltas) == MOST_DELTAS
        if group.done and (group.error is not None or not behind):
            break
        if chunks:
            await send(
                {"type": "http.response.body", "body": _events(reply, chunks), "more_body": True}
            )
        if behind:
            await asyncio.sleep(0)
    status = 200
    try:
        results = group.results()
        chunks += (
            await asyncio.to_thread(reply.ending, results) if reply.slow else reply.ending(results)
        )
    except ApiError as error:
        chunks += reply.failure(error)
        status = error.status
    last = b"" if reply.NAMED_EVENTS else b"data: [DONE]\n\n"
    await send({"type": "http.response.body", "body": _events(reply, chunks) + last})
    return status


def _events(reply: Reply, chunks: list[dict[str, Any]]) -> bytes:
    if reply.NAMED_EVENTS:
        return "".join([f"event: {c['type']}\ndata: {_dumps(c)}\n\n" for c in chunks]).encode()
    return "".join([f"data: {_dumps(chunk)}\n\n" for chunk in chunks]).encode()
