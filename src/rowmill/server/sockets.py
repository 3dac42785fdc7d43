"""The listening sockets, taken before the model loads so that a busy port is reported at once."""

import logging
import os
import socket
import sys
from contextlib import suppress

from rowmill.errors import RefusedError

log = logging.getLogger(__name__)

_SPARE_FILES = 512  # for pipes, the model's files and clients that are being refused


def bind(host: str, port: int, flags: str) -> socket.socket:
    """It does not listen yet, so a port that takes connections means a server that is ready."""
    listener = None
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda f: f[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # on Windows it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise RefusedError(
            f"Cannot listen on port {port} of {host}: {error}. Change {flags}."
        ) from error
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def allow_connections(count: int) -> None:
    """Raise the limit on open files, which is often 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        wanted = count + _SPARE_FILES
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                most = wanted if hard < 0 else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
            if (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < wanted:
                log.warning(
                    "The system allows %d open files, too few for %d connections. "
                    "Raise `ulimit -n`, or lower --max-connections.",
                    soft,
                    count,
                )
