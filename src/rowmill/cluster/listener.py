"""The HTTP server through which Decoders reach an engine's held prompts."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from rowmill.cluster import signing, wire
from rowmill.cluster.address import Address, resolves_to_loopback
from rowmill.cluster.signing import Envelope
from rowmill.cluster.store import PromptStore
from rowmill.cluster.wire import Computed, Identity, LinkCall, Problem
from rowmill.errors import PromptError, RefusedError, RowmillError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048
_PIECE_BYTES = 2**20


@dataclass(frozen=True)
class _LinkReply:
    status: HTTPStatus
    note: Any = None
    pages: bytes = b""


def bind_port(
    address: Address, secret: str | None, tls: ssl.SSLContext | None = None
) -> socket.socket:
    """A step of its own, so that a port that is taken is refused before a model is loaded."""
    try:
        if not secret and not resolves_to_loopback(address.host):
            raise RefusedError(
                f"Listening on {address}, beyond loopback, needs a shared secret. Give every "
                f"engine the same one: set {signing.SECRET_VARIABLE}, or use --link-secret."
            )
        if tls is None and not resolves_to_loopback(address.host):
            log.warning(
                "Prompts and their cache will leave %s in the clear. To encrypt them, give this "
                "engine --tls-cert, and its Decoders --link-ca.",
                address,
            )
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        port = socket.create_server(address, family=family, backlog=MAX_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        raise RefusedError(f"Cannot listen on {address}: {error}. Use another address.") from error
    port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return port


class LinkServer:
    """Serves on a thread of its own from when it is made, and owns `port`."""

    def __init__(
        self,
        port: socket.socket,
        secret: str | None,
        identity: Identity,
        store: PromptStore,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.address = Address(*port.getsockname()[:2])
        self._signer = signing.Signer(secret)
        self._identity = identity
        self._store = store
        wire.reader(LinkCall)  # built now, and not during the first request
        routes = [
            self._route("/link", self._link),
            self._route("/start", self._start),
            self._route("/pull", self._pull),
            self._route("/release", self._release),
            Route("/health", self._health),
            Route("/{path:path}", _misdirected, methods=["GET", "POST"]),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = tls
        self._server = uvicorn.Server(config)
        self._port = port
        self._thread = threading.Thread(
            target=self._server.run, args=([port],), name="rowmill-listener", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._port.close()

    def _route(self, path: str, handle: Callable[[LinkCall], Awaitable[_LinkReply]]) -> Route:
        async def endpoint(request: HttpRequest) -> Response:
            subject = f"{path} {request.headers.get(signing.NONCE_HEADER)}"
            call = await self._read(request, subject)
            if isinstance(call, HTTPStatus):
                return Response(status_code=call, headers={wire.VERSION_HEADER: wire.VERSION})
            try:
                if path != "/link" and call.fingerprint != self._identity.fingerprint:
                    reply = _LinkReply(HTTPStatus.PRECONDITION_FAILED, self._identity)
                else:
                    reply = await handle(call)
            except RowmillError as error:
                reply = _LinkReply(HTTPStatus.CONFLICT, Problem(str(error)))
            return await self._write(reply, subject)

        return Route(path, endpoint, methods=["POST"])

    async def _read(self, request: HttpRequest, subject: str) -> LinkCall | HTTPStatus:
        if request.headers.get(wire.VERSION_HEADER) != wire.VERSION:
            return HTTPStatus.UPGRADE_REQUIRED
        if (envelope := self._signer.check(subject, request.headers)) is None:
            return HTTPStatus.UNAUTHORIZED
        if envelope.note_bytes > wire.MAX_NOTE_BYTES or envelope.page_bytes:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        body = bytearray()
        try:
            async for piece in request.stream():
                if len(body) + len(piece) > envelope.note_bytes:
                    return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
                body += piece
            if Envelope.around(note := bytes(body)) == envelope:
                return wire.read_note(LinkCall, note)
        except (ClientDisconnect, ValueError):
            pass
        return HTTPStatus.BAD_REQUEST

    async def _write(self, reply: _LinkReply, subject: str) -> Response:
        note = b"" if reply.note is None else wire.write_note(reply.note)
        envelope = await asyncio.to_thread(Envelope.around, note, reply.pages)

        async def pieces() -> AsyncIterator[bytes]:
            yield note
            for start in range(0, len(reply.pages), _PIECE_BYTES):
                piece = reply.pages[start : start + _PIECE_BYTES]
                self._store.sent_bytes += len(piece)
                yield piece

        headers = self._signer.headers(f"{subject} {reply.status.value}", envelope)
        return StreamingResponse(pieces(), reply.status, headers)

    async def _link(self, _: LinkCall) -> _LinkReply:
        return _LinkReply(HTTPStatus.OK, self._identity)

    async def _start(self, call: LinkCall) -> _LinkReply:
        if call.request is None or self._identity.role != "Prompt":
            raise PromptError("Only a Prompt engine can be given a request, and it needs one.")
        sampling = call.request.sampling
        most, least = min(1, sampling.max_new_tokens), min(1, sampling.min_new_tokens)
        first = replace(sampling, max_new_tokens=most, min_new_tokens=least)
        self._store.start([replace(call.request, id=call.key, sampling=first, stream=False)])
        return _LinkReply(HTTPStatus.OK)

    async def _pull(self, call: LinkCall) -> _LinkReply:
        held = self._store.find(call.key)
        if not await _done_within_poll(held.ticket.result):
            return _LinkReply(HTTPStatus.ACCEPTED)
        result = held.ticket.result.result()
        if result.error is not None:
            raise PromptError(result.error)
        if held.request.hold and not await _done_within_poll(held.pages()):
            return _LinkReply(HTTPStatus.ACCEPTED)
        pages = held.pages().result() if held.request.hold else b""
        return _LinkReply(HTTPStatus.OK, Computed(held.request, result), pages)

    async def _release(self, call: LinkCall) -> _LinkReply:
        self._store.release(call.key)
        return _LinkReply(HTTPStatus.OK)

    async def _health(self, _: HttpRequest) -> Response:
        store, stuck = self._store, self._store.stuck
        workers = [
            {"device": d.settings.device, "backend": d.engine.description} | asdict(d.stats)
            for d in store.drivers
        ]
        return JSONResponse(
            {
                "status": "stuck" if stuck else "ok",
                "role": self._identity.role.lower(),
                "held_prompts": len(store),
                "expired_prompts": store.expired,
                "sent_bytes": store.sent_bytes,
                "workers": workers,
            },
            HTTPStatus.SERVICE_UNAVAILABLE if stuck else HTTPStatus.OK,
        )


async def _done_within_poll(future: Future[Any]) -> bool:
    """Waits for half a poll at most, and never cancels the future."""
    waiting = asyncio.wrap_future(future)
    waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([waiting], timeout=wire.POLL_SECONDS / 2)
    return future.done()


async def _misdirected(_: HttpRequest) -> Response:
    return PlainTextResponse(
        "This port links rowmill engines. Send requests to a server with --role decoder.\n", 404
    )
