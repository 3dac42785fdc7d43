"""How a server listens, and what it refuses."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from rowmill.checks import check_integer, check_number
from rowmill.declarations import option, path
from rowmill.engine.request import Sampling
from rowmill.errors import RefusedError
from rowmill.models.hub import plain_name
from rowmill.tls import server_context

LOOPBACK = "127.0.0.1"
MAX_BODY_BYTES = 4 * 2**20
MAX_N = 128  # as at OpenAI
MAX_SEQUENCES = 1024  # of one request: its prompts times its samples

_ORIGIN = re.compile(r"(?ai)[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?/?")

_http, _tcp, _limit = (partial(option, group=name) for name in ("HTTP", "TCP", "limits"))


@dataclass(frozen=True, repr=False)  # a repr would show the key
class ServerOptions:
    """Making one checks it. Port 0 takes any free port."""

    model: str  # as it is loaded, perhaps with a revision
    adapters: tuple[str, ...] = ()  # their names
    tcp_sampling: Sampling = field(default_factory=Sampling)
    tcp_repeatable: bool = False  # else each connection draws from a random stream of its own
    tls: ssl.SSLContext | None = field(init=False, compare=False)  # for HTTP and TCP alike

    host: str = _http(LOOPBACK, str, "HOST", "the address to listen on; loopback is this machine")
    port: int = _http(8000, int, "PORT", "0 takes a free one")
    api_key: str | None = _http(None, str, "KEY", "require it (default: $ROWMILL_API_KEY)")
    served_model_name: Sequence[str] = _http(
        (), str, "NAME", "other names for the model", many=True
    )
    allow_origin: Sequence[str] = _http(
        (), str, "ORIGIN", "let pages from there call the API, as in https://example.com", many=True
    )
    tls_cert: str | None = _http(None, path, "F", "serve by TLS, with the PEM certificate in F")
    tls_key: str | None = _http(None, path, "F", "its private key, if F lacks it")
    tcp_port: int | None = _tcp(None, int, "PORT", "default: no TCP")
    tcp_host: str = _tcp(LOOPBACK, str, "HOST", "whatever --host is")
    tcp_idle_ms: float = _tcp(50.0, float, "MS", "the silence that ends a request")
    max_queue: int = _limit(2048, int, "N", "most sequences running or waiting")
    max_connections: int = _limit(1024, int, "N", "for each of HTTP and TCP")
    client_timeout: float = _limit(30.0, float, "S", "to send a request, or to read on")
    drain_timeout: float = _limit(60.0, float, "S", "to finish the requests after SIGTERM")
    timeout: float = _limit(120.0, float, "S", "for a worker's step, before it is restarted")

    def __post_init__(self) -> None:
        object.__setattr__(self, "tls", server_context(self.tls_cert, self.tls_key))
        check_integer("--port", self.port, 0, 65535)
        if self.tcp_port is not None:
            check_integer("--tcp-port", self.tcp_port, 0, 65535)
        if self.port and self.port == self.tcp_port:
            raise RefusedError(f"--port and --tcp-port are both {self.port}. Give each its own.")
        check_number("--client-timeout", self.client_timeout, 0.1, 86400)
        check_number("--tcp-idle-ms", self.tcp_idle_ms, 1, 86_400_000)
        check_number("--timeout", self.timeout, 0.1, 86400)
        check_number("--drain-timeout", self.drain_timeout, 0, 86400)
        check_integer("--max-connections", self.max_connections, 1, 2**20)
        check_integer("--max-queue", self.max_queue, 1, 2**20)
        if not (self.host.strip() and self.tcp_host.strip()):
            raise RefusedError("A host is empty. To listen on every address, give 0.0.0.0.")
        key = self.api_key
        if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise RefusedError("The API key must be printable ASCII, not empty and without spaces.")
        if not all(name.strip() for name in self.served_model_name):
            raise RefusedError("A --served-model-name is empty.")
        for name in (*self.names, self.model):
            if name in self.adapters:
                raise RefusedError(f"An adapter is named {name!r}, like the model. Rename it.")
        for origin in self.allow_origin:
            if not _ORIGIN.fullmatch(origin):
                raise RefusedError(
                    f"--allow-origin takes a scheme and a host, as in https://example.com or "
                    f"http://example.com:3000, not {origin!r}. There is no wildcard."
                )

    @property
    def names(self) -> tuple[str, ...]:
        """The model's, in requests and replies. A request that names none gets the first."""
        return tuple(dict.fromkeys((*self.served_model_name, plain_name(self.model))))

    def shown(self, asked: str | None) -> str:
        """What a reply calls the model or adapter that a request named."""
        if not asked:
            return self.names[0]
        return plain_name(asked) if asked == self.model else asked

    @property
    def origins(self) -> list[str]:
        """As a browser spells them: in lower case, with no slash and no default port."""
        spelled = (origin.lower().removesuffix("/") for origin in self.allow_origin)
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each) for each in spelled]
