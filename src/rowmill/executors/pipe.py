"""Values over a pipe between a parent and its own child: a length, then a pickle."""

import pickle
from typing import IO, Any

GREETING = b"rowmill worker\n"  # a child's first words; whatever Python printed before is skipped
_LENGTH_BYTES = 8


def write_value(pipe: IO[bytes], value: object) -> None:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    pipe.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
    pipe.flush()


def read_value(pipe: IO[bytes]) -> Any:
    """Raises EOFError once the other end is gone, even if it went in the middle of a value."""
    length = int.from_bytes(_read_exactly(pipe, _LENGTH_BYTES), "little")
    return pickle.loads(_read_exactly(pipe, length))


def _read_exactly(pipe: IO[bytes], count: int) -> bytes:
    data = pipe.read(count)
    if len(data) < count:
        raise EOFError
    return data
