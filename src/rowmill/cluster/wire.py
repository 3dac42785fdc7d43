"""What linked engines say to each other over HTTP: JSON notes and raw pages.

A note is one of the dataclasses below, as JSON. A request's body is a note. A reply's is a note,
then any pages.
"""

import json
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from rowmill.engine.request import Request, Result
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError, RowmillError
from rowmill.models.adapter import adapter_key

if TYPE_CHECKING:
    from pydantic import TypeAdapter

    from rowmill.engine.engine import Engine

VERSION = "2"  # goes up when a note changes, or a backend's layout of a page
MAX_NOTE_BYTES = 32 * 2**20  # a prompt of a million tokens takes 7 MB
POLL_SECONDS = 1.0  # a pull is answered within this time, if only with "not yet"


VERSION_HEADER = "rowmill-protocol"


T = TypeVar("T")


class LinkError(RowmillError):
    """The other engine is out of reach, silent, or stopped in the middle of an answer."""


class MismatchError(LinkError):
    """The other engine answers, but has another protocol, secret or model."""


class DeclinedError(RowmillError):
    """The other engine is healthy, and refused this one request."""


@dataclass(frozen=True)
class Identity:
    role: str
    cluster_id: int
    backend: str
    precision: str
    adapters: tuple[str, ...]  # digests of their contents, each after its name if it has one
    fingerprint: str  # covers the three above, and the model
    page_size: int
    page_bytes: int

    def bytes_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size) * self.page_bytes


@dataclass(frozen=True)
class LinkCall:
    fingerprint: str  # the sender's: an address may come to serve another model
    key: int
    request: Request | None = None  # only for /start


@dataclass(frozen=True)
class Computed:
    """A prompt that is ready. Its pages follow this note, if it has `hold`."""

    __pydantic_config__: ClassVar = {"val_json_bytes": "hex"}  # as `write_note` spells states

    request: Request
    result: Result


@dataclass(frozen=True)
class Problem:
    message: str


def identify(engine: "Engine", settings: EngineSettings, role: str, cluster_id: int) -> Identity:
    adapters = [f"{name}={adapter_key(path)}" for name, path in settings.adapters.items()]
    adapters += [adapter_key(settings.adapter)] if settings.adapter else []
    backend = engine.backend
    return Identity(
        role,
        cluster_id,
        engine.description.partition(" ")[0],
        backend.precision,
        tuple(sorted(adapters)),
        engine.fingerprint,
        backend.page_size,
        backend.page_bytes,
    )


def difference(ours: Identity, theirs: Identity) -> str | None:
    """Why the two cannot exchange pages."""
    if theirs.precision != ours.precision:
        return f"runs in precision {theirs.precision}, and this engine in {ours.precision}"
    if theirs.backend != ours.backend:
        return f"runs on the backend {theirs.backend}, and this engine on {ours.backend}"
    if theirs.adapters != ours.adapters:
        return "has other adapters than this engine"
    if theirs.fingerprint != ours.fingerprint:
        return "has another model than this engine"
    if (theirs.page_size, theirs.page_bytes) != (ours.page_size, ours.page_bytes):
        way = " (--precision w8a16 has one way on every CPU)" if ours.backend == "cpu" else ""
        return f"lays out its pages in another way than this engine{way}"
    return None


def write_note(note: Any) -> bytes:
    return json.dumps(asdict(note), separators=(",", ":"), default=bytes.hex).encode()


def read_note(kind: type[T], data: bytes) -> T:
    """Raises ValueError unless every field has its type and a sound value."""
    model: type = kind
    try:
        note: T = reader(model).validate_json(data, strict=True)
    except RefusedError as error:
        raise ValueError(str(error)) from error
    return note


@cache
def reader(kind: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
