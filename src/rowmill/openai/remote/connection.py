"""One HTTP exchange with an endpoint. The key is taken out of all that comes back."""

import json
import logging
import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Literal

import httpx2

from rowmill.loopback import is_loopback
from rowmill.openai.client import base_of, checked_key, client_factory, detail_of, printable

log = logging.getLogger(__name__)

KEY_VARIABLE = "ROWMILL_URL_KEY"
SERVER_KEY_VARIABLE = "ROWMILL_API_KEY"
MAX_REPLY_BYTES = 128 * 2**20
CONNECT_SECONDS = 20.0
_SECRET_LENGTH = 12  # a shorter key, such as "ollama", may be an ordinary word in an answer

Fault = Literal["unreachable", "busy", "timeout", "broken", "rejected", "fatal"]


@dataclass(frozen=True)
class HttpExchange:
    status: int | None = None  # None if no whole reply came
    body: Any = None  # decoded, if it is JSON
    fault: Fault | None = None
    reason: str = ""  # of the fault
    retry_after: float | None = None  # seconds


def key_for(host: str, given: str | None) -> str:
    """The key that guards the user's own server is sent to no other machine unasked."""
    own = os.environ.get(SERVER_KEY_VARIABLE, "") if is_loopback(host) else ""
    return checked_key((os.environ.get(KEY_VARIABLE) or own) if given is None else given)


class HttpSender:
    """Each thread calls `open` for a client of its own, and passes that to `send`."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.base, self.timeout = base_of(url), timeout
        parts = httpx2.URL(self.base)
        self._key = key_for(parts.host, api_key)
        local, encrypted = is_loopback(parts.host), parts.scheme == "https"
        if self._key and not (local or encrypted):
            log.warning("%s is not https, so the key and the rows travel unencrypted.", self.base)
        self._open = client_factory(
            self.base,
            self._key,
            {"Content-Type": "application/json"},
            use_proxy=encrypted and not local,  # a proxy can read plain HTTP, key and all
        )

    def open(self) -> httpx2.Client:
        connect = min(self.timeout, CONNECT_SECONDS)
        return self._open(timeout=httpx2.Timeout(self.timeout, connect=connect))

    def send(self, http: httpx2.Client, path: str, body: Mapping[str, Any] | None) -> HttpExchange:
        """POST the body, or GET."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        deadline, data = time.monotonic() + self.timeout, bytearray()
        try:
            with http.stream(method, self.base + path, content=content) as response:
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > MAX_REPLY_BYTES:
                        most = f"{MAX_REPLY_BYTES / 2**20:,g} MiB"
                        return HttpExchange(fault="rejected", reason=f"its reply is over {most}")
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("")
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            return HttpExchange(fault="unreachable", reason=f"no connection ({self._said(error)})")
        except httpx2.TimeoutException:
            return HttpExchange(fault="timeout", reason=f"no reply in {self.timeout:g} s")
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            return HttpExchange(fault="broken", reason=f"a lost connection ({self._said(error)})")
        return self._judged(response, bytes(data))

    def _judged(self, response: httpx2.Response, data: bytes) -> HttpExchange:
        status = response.status_code
        try:
            body = json.loads(data, parse_constant=lambda _: None)
            error = body.get("error") if isinstance(body, dict) else None
            if error or status >= 300 or len(self._key) >= _SECRET_LENGTH:
                body = self._without_key(body)
        except (ValueError, RecursionError):
            body = error = None
        code = error.get("code") if isinstance(error, dict) else None
        if status < 300 and error:  # a gateway that had already sent its status
            status = code if isinstance(code, int) and 400 <= code < 600 else 502
        if status < 300:
            return HttpExchange(status, body)
        said = self._said(response.reason_phrase) if body is None else detail_of(body)
        found = HttpExchange(status, body, "rejected", f"HTTP {status}: {said.rstrip('. ')}")
        if status < 400:
            target = self._said(response.headers.get("Location", "another address"))
            reason = f"it redirects to {target}. If that is right, give it to --url"
            return replace(found, fault="fatal", reason=reason)
        if status == 401:
            return replace(found, fault="fatal", reason=f"{found.reason}. {self._key_advice()}")
        if status == 402 or code == "insufficient_quota":
            return replace(found, fault="fatal")
        if status in (408, 409, 429) or (status >= 500 and status != 501):
            wait = _retry_after(response.headers)
            busy = status in (429, 503, 529) or wait is not None
            return replace(found, fault="busy" if busy else "broken", retry_after=wait)
        return found

    def _key_advice(self) -> str:
        if self._key:
            return "Check the key"
        advice = f"Give its key with --api-key or ${KEY_VARIABLE}"
        if os.environ.get(SERVER_KEY_VARIABLE):
            advice += f" (${SERVER_KEY_VARIABLE} is sent only to this machine)"
        return advice

    def _said(self, words: object) -> str:
        return printable(self._without_key(str(words)))

    def _without_key(self, value: Any) -> Any:
        """Some servers quote the request's headers back."""
        if isinstance(value, str) and self._key and self._key in value:
            edge = "" if len(self._key) >= _SECRET_LENGTH else r"\b"
            return re.sub(edge + re.escape(self._key) + edge, "[key]", value)
        if isinstance(value, dict):
            return {self._without_key(k): self._without_key(v) for k, v in value.items()}
        if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
            return list(map(self._without_key, value))
        return value


def _retry_after(headers: httpx2.Headers) -> float | None:
    """OpenAI's milliseconds, or else HTTP's seconds or date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        text = headers.get(name, "")
        try:
            date = parsedate_tz(text)
            seconds = mktime_tz(date) - time.time() if date else float(text) * unit
        except (ValueError, OverflowError):
            continue
        if not math.isnan(seconds):
            return max(0.0, seconds)
    return None
