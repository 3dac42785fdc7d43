"""The HTTP client for another engine's LinkServer."""

import logging
import secrets
import ssl
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import BadStatusLine, HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import TypeVar

from rowmill.cluster import signing, wire
from rowmill.cluster.address import Address, resolves_to_loopback
from rowmill.cluster.signing import Envelope
from rowmill.cluster.wire import (
    Computed,
    DeclinedError,
    Identity,
    LinkCall,
    LinkError,
    MismatchError,
    Problem,
)
from rowmill.engine.request import Request

log = logging.getLogger(__name__)

SILENCE_SECONDS = 15.0  # a healthy peer answers every second, however long its prompts take

T = TypeVar("T")


@dataclass(frozen=True)
class Prefilled:
    computed: Computed
    pages: bytes


@dataclass(frozen=True)
class _PeerReply:
    status: int
    note: bytes
    pages: bytes


@dataclass(frozen=True)
class Peer:
    """Safe in any thread: each exchange has a connection. Raises LinkError, DeclinedError."""

    address: Address
    ours: Identity
    secret: str | None
    silence: float | None = SILENCE_SECONDS  # the longest wait for its next byte
    source: str | None = None  # the local address to connect from
    tls: ssl.SSLContext | None = None

    def __str__(self) -> str:
        return f"The engine at {self.address}"

    def link(self, role: str, cluster_id: int | None = None) -> None:
        """Check that it is who it should be, and that it can exchange pages with us."""
        theirs = self._note(Identity, self._exchange("/link", 0))
        if theirs.role != role:
            raise MismatchError(f"{self} has the role {theirs.role}, not {role}.")
        if cluster_id not in (None, theirs.cluster_id):
            raise MismatchError(f"{self} is cluster {theirs.cluster_id}, not {cluster_id}.")
        self._compare(theirs)
        with suppress(OSError):
            if self.tls is None and not resolves_to_loopback(self.address.host):
                log.warning(
                    "Prompts will go to %s in the clear. To encrypt them, give that engine "
                    "--tls-cert, and this one --link-ca.",
                    self.address,
                )

    def start(self, key: int, request: Request) -> None:
        """Have it compute the prompt, and each sample's first token."""
        self._exchange("/start", key, request)

    def pull(self, key: int, tokens: int, cancelled: threading.Event) -> Prefilled:
        """Wait for a prompt of `tokens`. It stays there until `release`."""
        size = self.ours.bytes_for(tokens)
        while not cancelled.is_set():
            answer = self._exchange("/pull", key, most_pages=size)
            if answer.status == HTTPStatus.OK:
                computed = self._note(Computed, answer)
                if (length := len(computed.request.prompt)) != tokens:
                    raise DeclinedError(f"{self} holds a prompt of {length} tokens, not {tokens}.")
                return Prefilled(computed, answer.pages)
        raise DeclinedError("The request was given up.")

    def release(self, key: int) -> None:
        with suppress(LinkError, DeclinedError):  # then the pages expire
            self._exchange("/release", key)

    def _exchange(
        self, path: str, key: int, request: Request | None = None, *, most_pages: int = 0
    ) -> _PeerReply:
        note = wire.write_note(LinkCall(self.ours.fingerprint, key, request))
        if len(note) > wire.MAX_NOTE_BYTES:
            raise DeclinedError(f"The request is over a link's {wire.MAX_NOTE_BYTES:,} bytes.")
        nonce = secrets.token_hex(16)
        subject = f"{path} {nonce}"
        headers = signing.Signer(self.secret).headers(subject, Envelope.around(note))
        headers |= {signing.NONCE_HEADER: nonce, "connection": "close"}
        try:
            if not self.secret and not resolves_to_loopback(self.address.host):
                raise MismatchError(
                    f"A link to {self.address}, beyond loopback, needs a shared secret. Give every "
                    f"engine the same one: set {signing.SECRET_VARIABLE}, or use --link-secret."
                )
            with closing(self._connection()) as connection:
                connection.request("POST", path, note, headers)
                with connection.getresponse() as response:
                    answer = self._read(response, subject, most_pages)
        except TimeoutError as error:
            raise LinkError(f"{self} timed out: it sent nothing for {self.silence} s.") from error
        except (OSError, HTTPException, UnicodeError) as error:
            raise self._unreachable(error) from error
        if answer.status == HTTPStatus.PRECONDITION_FAILED:
            self._compare(self._note(Identity, answer))
        if answer.status not in (HTTPStatus.OK, HTTPStatus.ACCEPTED):
            raise DeclinedError(f"{self} says: {self._note(Problem, answer).message}")
        return answer

    def _connection(self) -> HTTPConnection:
        source = None if self.source is None else (self.source, 0)
        if self.tls is None:
            return HTTPConnection(*self.address, self.silence, source)
        return HTTPSConnection(
            *self.address, timeout=self.silence, source_address=source, context=self.tls
        )

    def _unreachable(self, error: Exception) -> LinkError:
        if isinstance(error, ssl.SSLCertVerificationError):
            cause = error.verify_message.rstrip(".")
            return MismatchError(
                f"{self} has a certificate that cannot be trusted: {cause}. "
                "--link-ca must hold it or its signer, and it must name the host of --link."
            )
        if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return MismatchError(f"{self} does not speak TLS. Give it --tls-cert.")
        hung_up = self.tls is None and isinstance(error, BadStatusLine | ConnectionResetError)
        advice = " If it has --tls-cert, give this one --link-ca." * hung_up
        return LinkError(f"{self} cannot be reached ({error!r:.200}).{advice}")

    def _read(self, response: HTTPResponse, subject: str, most_pages: int) -> _PeerReply:
        headers = {name.lower(): value for name, value in response.getheaders()}
        status, version = response.status, headers.get(wire.VERSION_HEADER)
        if version is None and status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise LinkError(f"{self} is overloaded or failing (HTTP {status}).")
        if version is None:
            raise MismatchError(f"What answers at {self.address} is not a Prompt engine.")
        if version != wire.VERSION:
            raise MismatchError(
                f"{self} speaks version {version[:20]!r} of the protocol, and this one "
                f"{wire.VERSION!r}. Install the same release of rowmill on both."
            )
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            raise DeclinedError(f"{self} could not read the request (HTTP {status}).")
        envelope = signing.Signer(self.secret).check(f"{subject} {status}", headers)
        if envelope is None:
            raise MismatchError(f"{self} has another secret. Give every engine the same one.")
        if envelope.note_bytes > wire.MAX_NOTE_BYTES or envelope.page_bytes > most_pages:
            raise DeclinedError(
                f"{self} offers {envelope.note_bytes + envelope.page_bytes:,} bytes, more than "
                "a prompt of this length takes."
            )
        note, pages = response.read(envelope.note_bytes), response.read(envelope.page_bytes)
        came, due = len(note) + len(pages), envelope.note_bytes + envelope.page_bytes
        if came < due:
            raise LinkError(f"{self} was cut short, after {came:,} of {due:,} bytes.")
        if Envelope.around(note, pages) != envelope:
            raise LinkError(f"{self} sent an answer that was damaged on the way.")
        return _PeerReply(status, note, pages)

    def _note(self, kind: type[T], answer: _PeerReply) -> T:
        try:
            return wire.read_note(kind, answer.note)
        except ValueError as error:
            raise LinkError(f"{self} sent an answer that cannot be read.") from error

    def _compare(self, theirs: Identity) -> None:
        if difference := wire.difference(self.ours, theirs):
            raise MismatchError(f"{self} {difference}. Start both with the same settings.")
