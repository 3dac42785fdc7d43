"""Uvicorn's HTTP/1.1, with the limits that it lacks: it would wait for a silent client for ever."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from rowmill.openai import ApiError
from rowmill.server.connections import Connection, Connections, send_last
from rowmill.server.metrics import Metrics


class GuardedHttp(H11Protocol):
    def __init__(self, connections: Connections, metrics: Metrics, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections
        self._metrics = metrics
        self._guard: Connection | None = None
        self._begun = False  # a request's first byte has come
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        try:
            self._guard = self._connections.admit(transport, self._time_out)
        except ApiError as error:
            self._refuse(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._guard is not None:
            self._guard.forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._guard is None or self._refused:
            return
        if not self._begun:
            self._begun = True
            self._guard.await_request()
        super().data_received(data)
        self._check_request()

    def on_response_complete(self) -> None:
        if self._guard is not None and not self._request_incomplete():
            self._begun = False
            self._guard.await_request()
        super().on_response_complete()  # which starts on a pipelined request
        self._check_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._guard is not None:
            self._guard.writing_paused()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._guard is not None:
            self._guard.writing_resumed()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError("This is not valid HTTP/1.1, or its headers are too large."))

    def _request_incomplete(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    def _check_request(self) -> None:
        if self._guard is not None and not self._request_incomplete():
            self._guard.got_request()

    def _time_out(self) -> None:
        if self._begun:
            message = f"The request did not arrive within {self._connections.timeout:g} s."
            self._refuse(ApiError(message, status=408, code="request_timeout"))
        else:
            self.transport.close()

    def _refuse(self, error: ApiError) -> None:
        self._refused = True
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True  # so that the application sends no second answer
            self.cycle.message_event.set()
        else:
            self._metrics.requests.labels("other", error.status).inc()
        if self.conn.our_state not in (h11.IDLE, h11.SEND_RESPONSE):  # it has been answered
            self.transport.close()
            return
        body = json.dumps(error.body())
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
            + ("retry-after: 1\r\n" if error.status == 429 else "")
        )
        self.flow.resume_reading()
        send_last(self.transport, f"{head}connection: close\r\n\r\n{body}".encode())
