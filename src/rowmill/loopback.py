"""Whether an address is this machine's own, so that nothing sent to it crosses a network."""

import ipaddress


def is_loopback(host: str) -> bool:
    """It looks no name up, so the only name that counts is localhost."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
