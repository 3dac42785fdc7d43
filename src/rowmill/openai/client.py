"""Talking to any OpenAI-compatible server: its address, its key, its streams and its errors."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import httpx2

from rowmill.errors import RefusedError, RowmillError
from rowmill.loopback import is_loopback

MAX_OBJECT_BYTES = 16 * 2**20  # a plain reply, or one event of a stream
MAX_STREAM_BYTES = 2**30
SILENCE_SECONDS = 1800  # a cold prefill of many long prompts on a CPU sends nothing for long
_EVENTS = "text/event-stream"


class StatusError(RowmillError):
    def __init__(self, url: str, status: int, detail: str) -> None:
        advice = " Give its key with --api-key." if status in (401, 403) else ""
        super().__init__(f"{url} answered HTTP {status}: {detail.rstrip('.')}.{advice}")
        self.status = status


class Client:
    """Safe in any thread. Each request has its own connection, so there is nothing to close."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.base = base_of(url)
        self._open = client_factory(
            self.base,
            checked_key(api_key or ""),
            {"Accept-Encoding": "identity"},  # compression would hold a stream's events back
            use_proxy=not is_loopback(httpx2.URL(self.base).host),
        )

    def request(
        self, path: str, body: Mapping[str, Any] | None = None, timeout: float = SILENCE_SECONDS
    ) -> Iterator[tuple[Mapping[str, Any], bool]]:
        """POST the body, or GET. Yields each JSON object of the reply, and whether it streams."""
        url, method = self.base + path, "GET" if body is None else "POST"
        try:
            with (
                self._open(timeout=timeout) as http,
                http.stream(method, url, json=body) as response,
            ):
                if not response.is_success:
                    raise StatusError(url, response.status_code, _explanation(response))
                if response.headers.get("content-type", "").lower().startswith(_EVENTS):
                    yield from ((item, True) for item in _events(response))
                else:
                    yield _object(b"".join(_body(response, MAX_OBJECT_BYTES)), url), False
        except (httpx2.HTTPError, UnicodeError) as error:
            raise RowmillError(f"The connection to {url} failed: {printable(error)}.") from error


def base_of(url: str) -> str:
    """Takes a bare host, a base with its version, or a whole endpoint."""
    try:
        parts = httpx2.URL(url if "://" in url else f"http://{url}")
        port_fits = parts.port is None or 0 < parts.port < 2**16
        usable = parts.scheme in ("http", "https") and parts.host and port_fits
    except (httpx2.InvalidURL, UnicodeError):
        usable = False
    if not usable or parts.userinfo or parts.query or not url.isascii() or " " in url:
        raise RefusedError(
            "--url takes a server's plain address, as in http://localhost:8000/v1. "
            "A key goes in --api-key."
        )
    path = parts.raw_path.decode().rstrip("/?").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc.decode()}{path or '/v1'}"


def checked_key(key: str) -> str:
    """Without the blanks around it. The refusal does not quote it."""
    if not ((key := key.strip()).isascii() and key.isprintable()):
        raise RefusedError(
            "The key for --url holds characters that a header cannot. Check --api-key, or the "
            "variable that gave it."
        )
    return key


def client_factory(
    base: str, key: str, headers: Mapping[str, str], *, use_proxy: bool
) -> Callable[..., httpx2.Client]:
    """Threads make their own clients with it: a shared pool scans all its connections each time.

    They follow no redirect, which could take the prompts to another host or turn a POST into a GET.
    """
    plain = base.startswith("http://")  # so the certificates, which are slow to load, are unused
    try:
        open_client = partial(
            httpx2.Client,
            headers={**headers, "Authorization": f"Bearer {key}"} if key else headers,
            verify=httpx2.create_ssl_context(verify=not plain),
            trust_env=use_proxy,
            follow_redirects=False,
        )
        open_client().close()
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise RefusedError(
            f"A proxy or certificate variable in the environment cannot be used: {error}"
        ) from error
    return open_client


def _body(response: httpx2.Response, limit: int) -> Iterator[bytes]:
    size = 0
    for piece in response.iter_bytes():
        if (size := size + len(piece)) > limit:
            raise RowmillError(f"{response.url} sent over {limit / 2**20:,g} MiB in one reply.")
        yield piece


def _events(response: httpx2.Response) -> Iterator[Mapping[str, Any]]:
    url, finished = str(response.url), False
    body = _body(response, MAX_STREAM_BYTES)
    limited = httpx2.Response(200, headers={"content-type": _EVENTS}, content=body)
    limited.request = response.request
    for event in httpx2.EventSource(limited, max_event_size=MAX_OBJECT_BYTES):
        if (data := event.data.strip()) == "[DONE]":
            return
        if data:
            item = _object(data.encode(), url)
            finished |= any(choice.get("finish_reason") for choice in objects(item, "choices"))
            yield item
    if not finished:
        raise RowmillError(f"{url} closed its stream before the end.")


def _object(data: bytes, url: str) -> Mapping[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise RowmillError(f"{url} sent {data[:60]!r}, not JSON. Is it OpenAI-compatible?")
    if value.get("error"):
        raise RowmillError(f"{url} failed: {detail_of(value)}")
    return value


def objects(item: Mapping[str, Any], name: str) -> list[Mapping[str, Any]]:
    """The objects in the list `item[name]`, whatever a server put there."""
    value = item.get(name)
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _explanation(response: httpx2.Response) -> str:
    if location := response.headers.get("Location"):
        return f"it redirects to {printable(location)}. If that is right, give it to --url"
    try:
        return detail_of(json.loads(b"".join(_body(response, 2**16))))
    except (RowmillError, ValueError, RecursionError, httpx2.HTTPError):
        return printable(response.reason_phrase)


def detail_of(value: object) -> str:
    for name in ("error", "message", "detail"):
        if isinstance(value, dict) and value.get(name):
            value = value[name]
    return printable(value)


def printable(value: object) -> str:
    """A server's words, without the codes that would steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in str(value)[:300])
