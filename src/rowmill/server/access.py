"""Who may use the HTTP front."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from rowmill.openai import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def refusal(headers: Headers, api_key: str | None) -> ApiError | None:
    if api_key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), api_key.encode())
        if matches and scheme.lower() == "bearer":
            return None
        message = 'The API key is missing or wrong. Send the header "Authorization: Bearer KEY".'
        return ApiError(message, status=401, code="invalid_api_key")
    # Loopback alone is no guard against a browser, which lets any page post to it.
    if "origin" in headers and not _is_local(headers["origin"]):
        message = "Requests from other sites' pages are refused unless the server has an --api-key."
        return ApiError(message, status=403, code="foreign_origin")
    return None


def _is_local(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
