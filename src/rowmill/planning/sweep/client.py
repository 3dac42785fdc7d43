"""The little of OpenAI's HTTP API that a sweep needs."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from rowmill.errors import RefusedError, RowmillError

MAX_LINE_BYTES = 16 * 2**20
MAX_REPLY_BYTES = 2**30
SILENCE_SECONDS = 1800  # a cold prefill of many long prompts on a CPU sends nothing for long


class StatusError(RowmillError):
    def __init__(self, url: str, status: int, detail: str) -> None:
        advice = " Give its key with --api-key." if status in (401, 403) else ""
        super().__init__(f"{url} answered HTTP {status}: {detail.rstrip('.')}.{advice}")
        self.status = status


@dataclass
class Reply:
    first_tokens: dict[int, float] = field(default_factory=dict)  # when, by the choice's index
    streamed: bool = True
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to another host, and turn the POST into a GET."""

    def redirect_request(self, *_: object) -> None:
        return None


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.base = _base_of(url)
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise RefusedError("--api-key holds characters that a header cannot. Check it.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._opener = urllib.request.build_opener(_NoRedirects)

    def models(self) -> list[Mapping[str, Any]]:
        listed = [
            entry for item in self._items("/models", None, 30) for entry in _list(item, "data")
        ]
        return [entry for entry in listed if isinstance(entry.get("id"), str)]

    def complete(self, path: str, body: Mapping[str, Any]) -> Reply:
        reply = Reply()
        for item in self._items(path, body, SILENCE_SECONDS, reply):
            if item.get("error"):
                raise RowmillError(f"{self.base}{path} failed: {_detail(item)}")
            for choice in _list(item, "choices"):
                # A chat stream opens with the role alone, before the prompt has been read.
                delta = choice.get("delta")
                opening = isinstance(delta, dict) and "role" in delta and not delta.get("content")
                if not opening or choice.get("finish_reason"):
                    reply.first_tokens.setdefault(_count(choice, "index") or 0, time.perf_counter())
            if isinstance(usage := item.get("usage"), dict):
                reply.prompt_tokens = _count(usage, "prompt_tokens")
                reply.output_tokens = _count(usage, "completion_tokens")
                reply.cached_tokens = _count(usage.get("prompt_tokens_details"), "cached_tokens")
        if not reply.first_tokens:
            raise RowmillError(f"{self.base}{path} sent no choices. Is it OpenAI-compatible?")
        return reply

    def _items(
        self, path: str, body: Mapping[str, Any] | None, timeout: float, reply: Reply | None = None
    ) -> Iterator[Mapping[str, Any]]:
        """The JSON objects of an event stream, or the one of a plain reply."""
        url, data = self.base + path, None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, self._headers)
        try:
            with self._opener.open(request, timeout=timeout) as response:
                if response.headers.get_content_type() == "text/event-stream":
                    yield from _events(response, url)
                    return
                if reply is not None:
                    reply.streamed = False
                yield _object(response.read(MAX_LINE_BYTES), url)
        except urllib.error.HTTPError as error:
            with error:
                raise StatusError(url, error.code, _explanation(error)) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise RowmillError(f"The connection to {url} failed: {cause!s:.200}.") from error


def _base_of(url: str) -> str:
    """Takes a bare host, a base with its version, or a whole endpoint."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.query or not url.isascii() or " " in url:
        raise RefusedError(
            "--url takes a server's plain address, as in http://localhost:8000/v1. "
            "A key goes in --api-key."
        )
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _events(response: http.client.HTTPResponse, url: str) -> Iterator[Mapping[str, Any]]:
    read, finished = 0, False
    while line := response.readline(MAX_LINE_BYTES):
        if (read := read + len(line)) > MAX_REPLY_BYTES:
            raise RowmillError(f"{url} sent over {MAX_REPLY_BYTES // 2**30} GiB in one reply.")
        if line.startswith(b"data:") and (data := line[5:].strip()):
            if data == b"[DONE]":
                return
            item = _object(data, url)
            finished |= any(choice.get("finish_reason") for choice in _list(item, "choices"))
            yield item
    if not finished:
        raise RowmillError(f"{url} closed its stream before the end, so the time would be wrong.")


def _object(data: bytes, url: str) -> Mapping[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise RowmillError(f"{url} sent {data[:60]!r}, not JSON. Is it OpenAI-compatible?")
    return value


def _list(item: Mapping[str, Any], name: str) -> list[Mapping[str, Any]]:
    value = item.get(name)
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _count(item: object, name: str) -> int | None:
    value = item.get(name) if isinstance(item, dict) else None
    return value if type(value) is int and 0 <= value < 2**40 else None


def _explanation(error: urllib.error.HTTPError) -> str:
    if location := error.headers.get("Location"):
        return f"it redirects to {printable(location)}. If that is right, give it to --url"
    try:
        return _detail(json.loads(error.read(2**16)))
    except (OSError, ValueError, RecursionError, http.client.HTTPException):
        return printable(error.reason)


def _detail(value: object) -> str:
    for name in ("error", "message", "detail"):
        if isinstance(value, dict) and value.get(name):
            value = value[name]
    return printable(value)


def printable(value: object) -> str:
    """A server's words, without the codes that would steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in str(value)[:300])
