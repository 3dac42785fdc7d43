"""Text for people, on standard output."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def show(text: str) -> None:
    """What the stream's encoding lacks becomes an escape, as in a pipe on Windows."""
    encoding = sys.stdout.encoding or "utf-8"
    with noticing_a_closed_pipe():
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


@contextmanager
def noticing_a_closed_pipe() -> Iterator[None]:
    """Windows reports one as EINVAL."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise BrokenPipeError from error
        raise
