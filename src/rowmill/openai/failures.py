"""Errors in OpenAI's shape."""

from typing import Any

from rowmill.errors import PromptError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 1000  # a message may quote the request, which may be megabytes


class ApiError(PromptError):
    """Why one request gets no answer, with the HTTP status that says so."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        if len(message) > _LONGEST_MESSAGE:
            message = message[:_LONGEST_MESSAGE] + "..."
        super().__init__(message)
        self.status = status
        self.param = param and param[:_LONGEST_MESSAGE]
        self.code = code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": _TYPES.get(self.status, usual),
                "param": self.param,
                "code": self.code,
            }
        }
