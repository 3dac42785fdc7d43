"""Who may use the HTTP front."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from rowmill.loopback import is_loopback
from rowmill.openai import ApiError
from rowmill.server.options import ServerOptions


def refusal(headers: Headers, options: ServerOptions) -> ApiError | None:
    if options.api_key is not None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer if scheme.lower() == "bearer" else "", headers.get("api-key", "")]
        if any(
            hmac.compare_digest(key.strip().encode(), options.api_key.encode()) for key in given
        ):
            return None
        message = 'The API key is missing or wrong. Send the header "Authorization: Bearer KEY".'
        return ApiError(message, status=401, code="invalid_api_key")
    # Loopback alone is no guard against a browser, which lets any page post to it.
    origin = headers.get("origin")
    if origin is not None and not _is_local(origin) and origin not in options.origins:
        return ApiError(
            "Requests from other sites' pages are refused, unless the server names the site in "
            "--allow-origin or has an --api-key.",
            status=403,
            code="foreign_origin",
        )
    return None


def _is_local(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
