"""Where an engine listens."""

import re
import socket
from ipaddress import ip_address
from typing import NamedTuple

from rowmill.errors import RefusedError

_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    match = _HOST_AND_PORT.fullmatch(text.strip().removeprefix("http://").rstrip("/"))
    if match is None or int(match[3]) > 65535:
        raise RefusedError(
            f"{text!r:.80} is not an address. Write HOST:PORT, as in 127.0.0.1:8001."
        )
    return Address(match[1] or match[2], int(match[3]))


def resolves_to_loopback(host: str) -> bool:
    """Whether every address of `host` is. Raises OSError if it has none."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"{host!r:.80} is not a host's name") from error
    return all(ip_address(place[0]).is_loopback for *_, place in found)
