"""Figures and tables as people read them."""

from collections.abc import Sequence

from rowmill.backends.cpu.limits import Rates


def spell_seconds(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.{1 if seconds >= 10 else 2 if seconds >= 0.1 else 3}f} s"


def spell_rates(rates: Rates) -> str:
    ops = rates.matmul_ops_per_second
    arithmetic = f"{ops / 1e12:,.0f} TOP/s" if ops >= 1e13 else f"{ops / 1e9:,.0f} GOP/s"
    return f"{rates.bytes_per_second / 1e9:,.0f} GB/s and {arithmetic}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. Cells stand to the right, as numbers do."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)
