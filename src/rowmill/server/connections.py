"""Counts the HTTP or TCP connections, and drops one whose client stalls."""

import asyncio
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from rowmill.openai import ApiError

LINGER_SECONDS = 2.0  # closing with unread input would reset the connection, and lose our reply
EVICTION_SECONDS = 2.0  # at the limit, a client whose request is this late is dropped
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


class Connections:
    """The open connections of one front."""

    def __init__(self, limit: int, timeout: float) -> None:
        self.timeout = timeout
        self._limit = limit
        self._open: set[Connection] = set()
        self._awaited: dict[Connection, float] = {}  # since when, longest first

    def __len__(self) -> int:
        return len(self._open)

    def admit(self, transport: asyncio.Transport, on_timeout: Callable[[], None]) -> "Connection":
        """Raises ApiError at the limit. `on_timeout` ends a client whose request is overdue."""
        if len(self._open) >= self._limit:
            oldest = next(iter(self._awaited), None)
            if oldest is None or time.monotonic() - self._awaited[oldest] < EVICTION_SECONDS:
                raise ApiError(
                    f"The server has {self._limit:,} connections open, which is its "
                    "--max-connections. Try again shortly.",
                    status=429,
                    code="too_many_connections",
                )
            oldest.drop()
        connection = Connection(self, transport, on_timeout)
        self._open.add(connection)
        connection.await_request()
        return connection

    def drop_all(self) -> None:
        for connection in list(self._open):
            connection.drop()


class Connection:
    """Two timers: one while a request is incomplete, one while the client leaves a reply unread."""

    def __init__(
        self, connections: Connections, transport: asyncio.Transport, on_timeout: Callable[[], None]
    ) -> None:
        self._connections = connections
        self._transport = transport
        self._on_timeout = on_timeout
        self._loop = asyncio.get_running_loop()
        self._reading: asyncio.TimerHandle | None = None
        self._writing: asyncio.TimerHandle | None = None
        # The protocol then hears of any unsent byte. With TLS, asyncio pauses at the limit itself.
        transport.set_write_buffer_limits(int(is_encrypted(transport)), 0)

    def await_request(self) -> None:
        """Restart the timer. Only a complete request stops it: single bytes do not."""
        self.got_request()
        if self in self._connections._open:
            self._connections._awaited[self] = time.monotonic()
            self._reading = self._loop.call_later(self._connections.timeout, self._on_timeout)

    def got_request(self) -> None:
        self._connections._awaited.pop(self, None)
        if self._reading is not None:
            self._reading.cancel()
            self._reading = None

    def writing_paused(self) -> None:
        unsent = self._transport.get_write_buffer_size()
        self._writing = self._loop.call_later(self._connections.timeout, self._check_reader, unsent)

    def writing_resumed(self) -> None:
        if self._writing is not None:
            self._writing.cancel()
            self._writing = None

    def drop(self) -> None:
        self.forget()
        self._transport.abort()

    def forget(self) -> None:
        self.got_request()
        self.writing_resumed()
        self._connections._open.discard(self)

    def _check_reader(self, unsent_before: int) -> None:
        if self._transport.get_write_buffer_size() < unsent_before:
            self.writing_paused()
        else:
            reset(self._transport)


def is_encrypted(transport: asyncio.Transport) -> bool:
    """Such a stream cannot be closed in one direction alone."""
    return transport.get_extra_info("sslcontext") is not None


def reset(transport: asyncio.Transport) -> None:
    """End the connection with an error, so that a part of a reply does not pass for the whole."""
    with suppress(OSError):
        raw = transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    transport.abort()


def send_last(transport: asyncio.Transport, data: bytes) -> None:
    """Send `data` and the end of the stream, and close once the client has had time to read."""
    if not transport.is_closing():
        transport.write(data)
        try:
            if not is_encrypted(transport):
                transport.write_eof()
        except OSError:  # the client has reset the connection
            transport.abort()
        asyncio.get_running_loop().call_later(LINGER_SECONDS, transport.close)
