"""A server's life: load, listen, and drain when told to stop."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import uvicorn

from rowmill.errors import RefusedError, RowmillError
from rowmill.loopback import is_loopback
from rowmill.models.hub import plain_name
from rowmill.server.admission import Admission
from rowmill.server.app import HttpFront
from rowmill.server.connections import Connections
from rowmill.server.http_protocol import GuardedHttp
from rowmill.server.metrics import Metrics
from rowmill.server.options import ServerOptions
from rowmill.server.reading import Reader
from rowmill.server.service import Service
from rowmill.server.sockets import address_of, allow_connections, bind
from rowmill.server.tcp import TcpFront

log = logging.getLogger(__name__)

BACKLOG = 4096
LAST_WRITE_SECONDS = 2.0  # to send their errors to the clients that a drain cut short
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, n)]


def serve(service: Service, options: ServerOptions) -> None:
    """Returns after SIGTERM has drained it. Ctrl-C drains it too, then raises KeyboardInterrupt."""
    with ExitStack() as stack:
        http = stack.enter_context(bind(options.host, options.port, "--host or --port"))
        tcp = None
        if options.tcp_port is not None:
            flags = "--tcp-host or --tcp-port"
            tcp = stack.enter_context(bind(options.tcp_host, options.tcp_port, flags))
        allow_connections(options.max_connections * (2 if tcp else 1))
        stop = _Stop()
        asyncio.run(_live(service, options, http, tcp, stop))
    if stop.signal == signal.SIGINT:
        raise KeyboardInterrupt


class _Stop:
    """The first signal asks for a drain, and the second cuts it short."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.asked = asyncio.Event()
        self.urged = asyncio.Event()

    @contextmanager
    def listening(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def handle(number: int, _: object) -> None:
            event = self.asked if self.signal is None else self.urged
            self.signal = self.signal or number
            loop.call_soon_threadsafe(event.set)

        before = {number: signal.signal(number, handle) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


async def _live(
    service: Service,
    options: ServerOptions,
    http: socket.socket,
    tcp: socket.socket | None,
    stop: _Stop,
) -> None:
    async def load() -> Reader:
        reader, _ = await asyncio.gather(
            asyncio.to_thread(Reader, options, service), service.start()
        )
        return reader

    with stop.listening():
        try:
            reader = await _first(load(), stop.asked.wait())
            if not isinstance(reader, Reader):
                return
            fronts = _Fronts(service, options, reader)
            await fronts.open(http, tcp)
            fault = await _first(service.broken(), stop.asked.wait())
            await fronts.drain(stop.urged)
            if isinstance(fault, str):
                raise RowmillError(fault)
        finally:
            await service.close()


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are ours, since the TCP front must drain too


class _Fronts:
    def __init__(self, service: Service, options: ServerOptions, reader: Reader) -> None:
        self._service = service
        self._options = options
        self._reader = reader
        self._metrics = metrics = Metrics(service)
        self._admission = Admission(service, metrics, options.max_queue)
        self._connections = Connections(options.max_connections, options.client_timeout)
        self._tcp = TcpFront(options, reader, self._admission, metrics)
        self._tcp_server: asyncio.Server | None = None
        metrics.connections.labels("http").set_function(self._connections.__len__)
        metrics.connections.labels("tcp").set_function(self._tcp.connections.__len__)
        protocol: Any = partial(GuardedHttp, self._connections, metrics)
        config = uvicorn.Config(
            HttpFront(options, service, reader, self._admission, metrics).app(),
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # a client's mistakes go to the client, and not into our log
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=int(options.client_timeout) + 1,  # our own clock comes first
        )
        config.load()
        config.ssl = options.tls
        self._http = _Uvicorn(config)

    async def open(self, http: socket.socket, tcp: socket.socket | None) -> None:
        gc.collect()
        gc.freeze()  # or each full collection would walk every module, while the streams wait
        try:
            for listener in filter(None, (http, tcp)):
                listener.listen(BACKLOG)
        except OSError as error:  # another program took the port while the model loaded
            raise RefusedError(f"Cannot listen on {address_of(listener)}: {error}.") from error
        self._sampling = asyncio.create_task(self._metrics.keep_sampling())
        self._serving = asyncio.create_task(self._http.serve([http]))
        for slot, worker in enumerate(self._service.workers()):
            log.info("Worker %d (%s): %s.", slot, worker.device, worker.backend or worker.state)
        if tcp is not None:
            self._tcp_server = await asyncio.get_running_loop().create_server(
                self._tcp, sock=tcp, backlog=BACKLOG, ssl=self._options.tls
            )
        announce(self._options, http, tcp)

    async def drain(self, urged: asyncio.Event) -> None:
        log.info("Finishing the requests in flight. A second signal stops at once.")
        self._http.should_exit = True
        if self._tcp_server is not None:
            self._tcp_server.close()
        await _first(self._quiet(), urged.wait(), asyncio.sleep(self._options.drain_timeout))
        self._admission.shut("The server is shutting down.")
        await _first(self._quiet(), asyncio.sleep(LAST_WRITE_SECONDS))
        self._connections.drop_all()
        self._tcp.connections.drop_all()
        self._http.force_exit = True
        self._sampling.cancel()
        self._reader.close()
        await self._serving

    async def _quiet(self) -> None:
        await asyncio.shield(self._serving)
        while self._tcp.busy:
            await asyncio.sleep(0.05)


def announce(options: ServerOptions, http: socket.socket, tcp: socket.socket | None) -> None:
    exposed = [own for own in (http, tcp) if own and not is_loopback(own.getsockname()[0])]
    if exposed and options.tls is None:
        log.warning("Prompts and answers will cross the network in the clear. Set --tls-cert.")
    if tcp in exposed:
        log.warning("TCP has no authentication: anyone who reaches its port can use it.")
    if tcp is not None:
        log.info("Plain text on %s://%s", "tls" if options.tls else "tcp", address_of(tcp))
    if options.api_key is None and http in exposed:
        log.warning("Anyone who reaches this port can use the model. Set --api-key.")
    scheme = "https" if options.tls else "http"
    log.info("Serving %s on %s://%s", plain_name(options.model), scheme, address_of(http))


async def _first(*waits: Awaitable[object]) -> object:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
