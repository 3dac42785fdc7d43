"""Plain text over TCP: a client writes a prompt, and reads it back with its continuation."""

import asyncio
import codecs
import itertools
import logging
import time
from dataclasses import replace

from rowmill.openai import ApiError
from rowmill.server.admission import Admission, ClientKey, RequestGroup, client_left
from rowmill.server.connections import Connection, Connections, is_encrypted, reset, send_last
from rowmill.server.metrics import Metrics
from rowmill.server.options import MAX_BODY_BYTES, ServerOptions
from rowmill.server.reading import Reader, too_large

log = logging.getLogger(__name__)


class TcpFront:
    """Makes the protocol for each connection."""

    def __init__(
        self, options: ServerOptions, reader: Reader, admission: Admission, metrics: Metrics
    ) -> None:
        self.options = options
        self.reader = reader
        self.admission = admission
        self.metrics = metrics
        self.connections = Connections(options.max_connections, options.client_timeout)
        self.exchanges: set[_Exchange] = set()
        self.rows = itertools.repeat(0) if options.tcp_repeatable else itertools.count()

    def __call__(self) -> asyncio.Protocol:
        return _Exchange(self)

    @property
    def busy(self) -> bool:
        return any(exchange.busy for exchange in self.exchanges)


class _Exchange(asyncio.Protocol):
    """One connection: it receives until `_received` is None, and then answers."""

    def __init__(self, front: TcpFront) -> None:
        self._front = front
        self._received: bytearray | None = bytearray()
        self._guard: Connection | None = None
        self._silence: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None
        self._group: RequestGroup | None = None
        self._half_closed = False
        self._begun = False  # a part of the reply has been sent
        self._answered = False

    @property
    def busy(self) -> bool:
        """Whether a request has begun whose reply has not all been sent."""
        if self._answered:
            return self._transport.get_write_buffer_size() > 0
        return self._received is None or bool(self._received)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._front.exchanges.add(self)
        try:
            self._guard = self._front.connections.admit(transport, self._time_out)
        except ApiError as error:
            self._refuse(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_receiving()
        self._front.exchanges.discard(self)
        if self._guard is not None:
            self._guard.forget()
        if self._group is not None:
            self._group.fail(client_left())

    def data_received(self, data: bytes) -> None:
        if self._received is None:
            return
        self._received += data
        if len(self._received) > MAX_BODY_BYTES:
            self._refuse(too_large())
            return
        if self._silence is not None:
            self._silence.cancel()
        if not _ends_inside_a_character(self._received):
            idle = self._front.options.tcp_idle_ms / 1000
            self._silence = asyncio.get_running_loop().call_later(idle, self._begin)

    def eof_received(self) -> bool:
        if is_encrypted(self._transport):
            return False  # the client has left
        self._half_closed = True
        self._begin()
        return not self._answered  # whether to stay open

    def pause_writing(self) -> None:
        if self._guard is not None:
            self._guard.writing_paused()

    def resume_writing(self) -> None:
        if self._guard is not None:
            self._guard.writing_resumed()

    def _stop_receiving(self) -> None:
        self._received = None
        if self._silence is not None:
            self._silence.cancel()
        if self._guard is not None:
            self._guard.got_request()

    def _begin(self) -> None:
        if self._received is not None:
            self._task = asyncio.create_task(self._answer(bytes(self._received)))
            self._stop_receiving()

    async def _answer(self, data: bytes) -> None:
        front, arrived = self._front, time.perf_counter()
        try:
            front.admission.check_room()
            text, request = await front.reader.read(front.reader.plain_text, data)
            if self._transport.is_closing():
                raise client_left()
            host, *_ = self._transport.get_extra_info("peername") or [""]
            request = replace(request, row=next(front.rows))
            with front.admission.admit([request], arrived, ClientKey(host)) as group:
                self._group = group
                await self._relay(text, group)
        except ApiError as error:
            self._refuse(error)
        except Exception:
            log.exception("A request over TCP failed.")
            self._refuse(ApiError("The server failed. Its log says why.", status=500))

    async def _relay(self, unsent: str, group: RequestGroup) -> None:
        """Writes text as it comes, since only a failed write shows that a client has left."""
        while True:
            await group.wait_for_deltas()
            if group.error is not None:
                raise group.error
            unsent += "".join(delta.text for _, delta in group.take_deltas())
            if group.done:
                self._finish(unsent, 200)
                return
            self._transport.write(unsent.encode())
            self._begun, unsent = True, ""

    def _time_out(self) -> None:
        message = f"The request did not arrive within {self._front.options.client_timeout:g} s."
        self._refuse(ApiError(message, status=408))

    def _refuse(self, error: ApiError) -> None:
        self._stop_receiving()
        line = f"rowmill: error: {error}\n"
        if self._begun and not self._transport.is_closing():
            # The line too, since on Windows asyncio may end the stream cleanly before the reset.
            self._transport.write(f"\n{line}".encode(errors="replace"))
            reset(self._transport)
        self._finish(line, error.status)

    def _finish(self, text: str, status: int) -> None:
        self._answered = True
        self._group = None
        self._front.metrics.requests.labels("tcp", status).inc()
        send_last(self._transport, text.encode(errors="replace"))
        if self._half_closed or is_encrypted(self._transport):
            self._transport.close()


def _ends_inside_a_character(data: bytearray) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    return bool(decoder.getstate()[0])
