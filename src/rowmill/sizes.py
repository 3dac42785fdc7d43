"""Amounts of memory, as people type and read them."""

import re

from rowmill.errors import RefusedError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Bytes. 2GB is 2 x 1000^3, 2GiB is 2 x 1024^3, and a bare number is bytes."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise RefusedError(f"{size!r} is not a size. Write it as 512MB, 2GB or 1.5GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def spell_bytes(count: float) -> str:
    """To about three figures, in powers of 1,000."""
    power = max(1, min(4, (len(str(int(count))) - 1) // 3))
    value = count / 1000**power
    return f"{value:,.{0 if value >= 100 else 1}f} {'kMGT'[power - 1]}B"
