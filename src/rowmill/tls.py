"""TLS from certificate files, for the server and for the link between engines."""

import ssl
from pathlib import Path
from typing import NoReturn

from rowmill.errors import RefusedError
from rowmill.paths import expanded


def server_context(cert: str | None, key: str | None) -> ssl.SSLContext | None:
    """None without a certificate. `key` may be left out if the certificate's file has it too."""
    if cert is None:
        if key is not None:
            raise RefusedError("--tls-key needs --tls-cert, the certificate that goes with it.")
        return None

    def refuse_password() -> NoReturn:  # OpenSSL would ask for it on the terminal
        raise RefusedError(
            f"The key in {key or cert} has a password. Make a copy without one: "
            "openssl pkey -in KEY -out COPY"
        )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    cert_file = _readable(cert, "--tls-cert")
    key_file = None if key is None else _readable(key, "--tls-key")
    try:
        context.load_cert_chain(cert_file, key_file, password=refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise RefusedError(f"{key or cert} has the key of another certificate.") from error
        raise RefusedError(
            f"--tls-cert {cert} must hold a certificate, and {key or 'it or --tls-key'} its "
            f"private key, both as PEM text ({error.reason or 'one of them is missing'})."
        ) from error
    return context


def client_context(authority: str | None) -> ssl.SSLContext | None:
    """Trusts only what the certificates in that file signed, and checks the host's name."""
    if authority is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(_readable(authority, "--link-ca"))
    except ssl.SSLError as error:
        raise RefusedError(f"--link-ca {authority} holds no certificate as PEM text.") from error
    return context


def _readable(name: str, flag: str) -> Path:
    """The ssl module's own error would not say which file."""
    try:
        (path := expanded(name)).open("rb").close()
    except OSError as error:
        raise RefusedError(f"Cannot read {flag} {name}: {error.strerror}.") from error
    return path
