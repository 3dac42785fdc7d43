"""The HTTP front's routes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rowmill.engine import request as engine
from rowmill.openai import ENDPOINTS, ApiError, Endpoint
from rowmill.openai.bodies import Body
from rowmill.openai.embeddings import EMBEDDINGS, EmbeddingBody
from rowmill.server.access import refusal
from rowmill.server.admission import Admission, ClientKey, RequestGroup, client_left
from rowmill.server.classify import ClassifyBody
from rowmill.server.metrics import CONTENT_TYPE, Metrics
from rowmill.server.options import MAX_BODY_BYTES, ServerOptions
from rowmill.server.reading import SHORT_BYTES, Reader, too_large
from rowmill.server.responses import error_response, json_response, stream, watching
from rowmill.server.service import Service
from rowmill.server.systemone import Decider, SystemOneBody
from rowmill.server.tokenizing import DetokenizeBody, TokenizeBody

log = logging.getLogger(__name__)

# It returns a response, or the status of one that it has sent itself.
Handler = Callable[[Request, Send], Awaitable[Response | int]]
_PUBLIC = ("/health", "/openapi.json", "/docs", "/")  # they need no key
_AZURE_PREFIXES = ("/openai", "/openai/v1", "/openai/deployments/{deployment:path}")  # for /v1


class _Guarded:
    """Checks access, turns errors into responses, and counts each request."""

    def __init__(self, front: "HttpFront", path: str, handler: Handler) -> None:
        self._front = front
        self._route = path.partition("/{")[0]
        self._handler = handler
        self._public = path in _PUBLIC

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        answer: Response | int
        try:
            if not self._public and (error := refusal(request.headers, self._front.options)):
                raise error
            answer = await self._handler(request, send)
        except ApiError as error:
            answer = error_response(error)
        except Exception:
            log.exception("A request to %s failed.", self._route)
            answer = error_response(ApiError("The server failed. Its log says why.", status=500))
        status = answer if isinstance(answer, int) else answer.status_code
        self._front.metrics.requests.labels(self._route, status).inc()
        if isinstance(answer, Response):
            await answer(scope, receive, send)


class HttpFront:
    def __init__(
        self,
        options: ServerOptions,
        service: Service,
        reader: Reader,
        admission: Admission,
        metrics: Metrics,
    ) -> None:
        self.options = options
        self.metrics = metrics
        self._name = options.names[0]
        self._service = service
        self._reader = reader
        self._admission = admission
        self._decider = Decider()
        self._created = int(time.time())

    def app(self) -> Starlette:
        def route(method: str, path: str, handler: Handler) -> Route:
            return Route(path, _Guarded(self, path, handler), methods=[method])

        routes = [route("POST" if body else "GET", path, run) for path, run, body, _ in self._api()]
        routes.append(route("GET", "/openapi.json", self._document))
        routes += [route("GET", path, self._page) for path in ("/docs", "/")]
        routes += [
            route("POST" if body else "GET", prefix + path.removeprefix("/v1"), run)
            for prefix in _AZURE_PREFIXES
            for path, run, body, _ in self._api()
            if path.startswith("/v1/")
        ]
        cors = Middleware(
            CORSMiddleware,
            allow_origins=self.options.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("retry-after",),
        )
        return Starlette(
            routes=routes,
            middleware=[cors] if self.options.origins else [],
            exception_handlers={HTTPException: _no_such_route},
        )

    def _api(self) -> list[tuple[str, Handler, type[Body] | None, str]]:
        """The path, handler, body and summary of each route. One with a body takes a POST."""
        return [
            *(
                (path, partial(self._generate, e), e.body, e.summary)
                for path, e in ENDPOINTS.items()
            ),
            (EMBEDDINGS, self._embed, EmbeddingBody, "Embed texts, in OpenAI's format."),
            ("/v1/classify", self._classify, ClassifyBody, "Give each label its probability."),
            ("/v1/systemone", self._decide, SystemOneBody, "Answer typed questions about a state."),
            ("/tokenize", self._tokenize, TokenizeBody, "The tokens of a text or a chat."),
            ("/detokenize", self._detokenize, DetokenizeBody, "The text of some tokens."),
            ("/v1/models", self._models, None, "The model and its adapters."),
            ("/v1/models/{name:path}", self._model, None, "One of them."),
            ("/health", self._health, None, "The state of each worker; 503 if none is ready."),
            ("/metrics", self._metrics, None, "Figures for Prometheus."),
        ]

    @cached_property
    def _openapi(self) -> dict[str, Any]:
        """Made on first use, as its page is, so that start-up does not pay."""
        from rowmill.server import openapi

        return openapi.document((path, about, body) for path, _, body, about in self._api())

    @cached_property
    def _openapi_page(self) -> str:
        from rowmill.server import openapi

        return openapi.page(self._openapi)

    @contextmanager
    def _admitted(
        self, request: Request, requests: Sequence[engine.Request], arrived: float, user: str = ""
    ) -> Iterator[RequestGroup]:
        """The engine's requests are cancelled when their client leaves, or the block ends."""
        with (
            self._admission.admit(requests, arrived, _client(request, user)) as group,
            watching(group, request.receive),
        ):
            yield group

    async def _compute(
        self, request: Request, requests: Sequence[engine.Request], arrived: float, user: str = ""
    ) -> list[engine.Result]:
        if not requests:
            return []
        with self._admitted(request, requests, arrived, user) as group:
            await group.wait_until_done()
        return group.results()

    async def _generate(self, endpoint: Endpoint, request: Request, send: Send) -> Response | int:
        reader, data = self._reader, await self._body(request)
        arrived = time.perf_counter()
        parse = partial(reader.generation, endpoint, request.path_params.get("deployment"))
        call, requests = await reader.read(parse, data)
        reply = endpoint.reply(
            call, requests, reader.tokenizer, model=self.options.shown(call.model)
        )
        if call.stream:
            with self._admitted(request, requests, arrived, call.user) as group:
                return await stream(group, reply, send)
        results = await self._compute(request, requests, arrived, call.user)
        if reply.slow:
            return await asyncio.to_thread(lambda: json_response(reply.whole(results)))
        return json_response(reply.whole(results))

    async def _embed(self, request: Request, _: Send) -> Response:
        data = await self._body(request)
        arrived = time.perf_counter()
        parse = partial(self._reader.embedding, request.path_params.get("deployment"))
        call = await self._reader.read(parse, data)
        results = await self._compute(request, call.requests, arrived, call.body.user)
        return await asyncio.to_thread(lambda: json_response(call.whole(results)))

    async def _classify(self, request: Request, _: Send) -> Response:
        data = await self._body(request)
        arrived = time.perf_counter()
        body, task, requests = await self._reader.read(self._reader.classification, data)
        results = await self._compute(request, requests, arrived)
        return json_response(body.reply(task, results, self.options.shown(body.model)))

    async def _decide(self, request: Request, _: Send) -> Response:
        data = await self._body(request)
        compute = partial(self._compute, request, arrived=time.perf_counter())
        body, task = await self._reader.read(self._reader.decision, data)
        adapter = self._reader.adapter(body.own_model)
        reply = await self._decider.answer(body, task, self._reader.model, adapter, compute)
        return json_response({"model": self.options.shown(body.own_model), **reply})

    async def _tokenize(self, request: Request, _: Send) -> Response:
        data = await self._body(request)
        return json_response(await self._reader.read(self._reader.tokenization, data))

    async def _detokenize(self, request: Request, _: Send) -> Response:
        data = await self._body(request)
        return json_response(await self._reader.read(self._reader.detokenization, data))

    async def _body(self, request: Request) -> bytes:
        if (size := int(request.headers.get("content-length", 0))) > MAX_BODY_BYTES:
            raise too_large()
        # A short body is cheap to read, and may name a user who has room.
        self._admission.check_room(client=None if 0 < size <= SHORT_BYTES else _client(request))
        data = bytearray()
        try:
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY_BYTES:
                    raise too_large()
        except ClientDisconnect:
            raise client_left() from None
        return bytes(data)

    async def _models(self, request: Request, _: Send) -> Response:
        cards = [self._card(name) for name in (*self.options.names, *self.options.adapters)]
        return json_response({"object": "list", "data": cards})

    async def _model(self, request: Request, send: Send) -> Response:
        if not (name := request.path_params["name"]):
            return await self._models(request, send)
        return json_response(self._card(name))

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": self.options.shown(name),
            "object": "model",
            "created": self._created,
            "owned_by": "rowmill",
            "parent": self._reader.adapter(name) and self._name,
            "max_model_len": self._service.context,
        }

    async def _health(self, request: Request, _: Send) -> Response:
        workers, ready = self._service.workers(), self._service.ready
        whole = all(worker.state == "ready" for worker in workers)
        body: dict[str, Any] = {"status": "unavailable"}
        if ready:
            body["status"] = "ok" if whole else "degraded"
        if refusal(request.headers, self.options) is None:
            fields = ("device", "state", "backend", "pid", "restarts", "last_loss")
            body["model"] = self._name
            body["workers"] = [{name: getattr(w, name) for name in fields} for w in workers]
        return json_response(body, 200 if ready else 503)

    async def _metrics(self, request: Request, _: Send) -> Response:
        return Response(self.metrics.text(), media_type=CONTENT_TYPE)

    async def _document(self, request: Request, _: Send) -> Response:
        return json_response(self._openapi)

    async def _page(self, request: Request, _: Send) -> Response:
        return HTMLResponse(self._openapi_page)


def _client(request: Request, user: str = "") -> ClientKey:
    return ClientKey(request.client.host if request.client else "", user)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"There is no {request.method} {request.scope['path']:.200}. /docs lists the routes."
    response = error_response(ApiError(message, status=error.status_code, code="unknown_url"))
    response.headers.update(error.headers or {})
    return response
