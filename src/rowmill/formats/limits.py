"""The limits of what is read. docs/files.md states them."""

from rowmill.errors import RefusedError

ROW_CHARACTERS = 16_000_000
NESTING = 100
COLUMNS = 16_384
COLUMNS_A_FIELD = 1_000
SHEET_ROWS = 1_048_576
# What an error row keeps of a row that is past a limit.
KEPT_CHARACTERS = 1_000
# Deflate reaches about 1,000 to 1 on one repeated byte, and real data about 20 to 1.
EXPANSION = 500
EXPANSION_ALLOWED_BYTES = 100_000_000

TOO_LONG = (
    f"It is longer than the limit of {ROW_CHARACTERS:,} characters a row, "
    f"so only its first {KEPT_CHARACTERS:,} are kept."
)
TOO_DEEP = f"It is nested deeper than the limit of {NESTING} levels."


def refuse_bomb(name: str, packed: int, unpacked: int, way_out: str) -> None:
    if unpacked > max(EXPANSION_ALLOWED_BYTES, EXPANSION * packed):
        raise RefusedError(
            f"{name} unpacks to more than {EXPANSION_ALLOWED_BYTES // 10**6} MB and more than "
            f"{EXPANSION} times its size, which is the limit. If it is real data, {way_out}."
        )
