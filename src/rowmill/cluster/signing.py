"""How linked engines prove their shared secret.

The headers sign a body's lengths and digest, so that an unsigned message is refused before its body
is read.
"""

import hashlib
import hmac
import os
from collections.abc import Mapping
from dataclasses import dataclass

from rowmill.cluster.wire import VERSION, VERSION_HEADER

SECRET_VARIABLE = "ROWMILL_LINK_SECRET"
NONCE_HEADER = "rowmill-nonce"


def shared_secret(given: str | None) -> str | None:
    return given or os.environ.get(SECRET_VARIABLE) or None


@dataclass(frozen=True)
class Envelope:
    """A body's lengths and digest, which the headers sign."""

    note_bytes: int
    page_bytes: int
    digest: str

    @classmethod
    def around(cls, note: bytes, pages: bytes = b"") -> "Envelope":
        state = hashlib.sha256(note)
        state.update(pages)
        return cls(len(note), len(pages), state.hexdigest())


class Signer:
    """Proves the secret without sending it. `subject` ties a signature to one exchange."""

    def __init__(self, secret: str | None) -> None:
        self._key = (secret or "").encode(errors="surrogatepass")

    def headers(self, subject: str, envelope: Envelope) -> dict[str, str]:
        contents = f"{envelope.note_bytes} {envelope.page_bytes} {envelope.digest}"
        return {
            VERSION_HEADER: VERSION,
            "rowmill-contents": contents,
            "rowmill-signature": self._sign(subject, contents),
            "content-length": str(envelope.note_bytes + envelope.page_bytes),
        }

    def check(self, subject: str, headers: Mapping[str, str]) -> Envelope | None:
        """None unless whoever wrote the headers has the secret."""
        contents = headers.get("rowmill-contents", "")
        signature = headers.get("rowmill-signature", "")
        if not hmac.compare_digest(signature.encode(), self._sign(subject, contents).encode()):
            return None
        match contents.split():
            case [note, pages, digest] if all(n.isdecimal() and len(n) < 20 for n in (note, pages)):
                return Envelope(int(note), int(pages), digest)
        return None

    def _sign(self, subject: str, contents: str) -> str:
        return hmac.new(
            self._key, f"{VERSION}\n{subject}\n{contents}".encode(), "sha256"
        ).hexdigest()
