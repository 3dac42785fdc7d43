"""Starts the Python process of a local worker, which then waits to be told what it is for.

This module imports almost nothing, so that a command can call it before its own imports.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_spare: "list[subprocess.Popen[bytes]]" = []


@contextmanager
def spare_process() -> Iterator[None]:
    """Starts the first worker's process now, so that it and its parent import side by side."""
    with suppress(OSError):  # the pool tries again, and reports it
        _spare.append(_start())
    try:
        yield
    finally:
        end_spare()


def end_spare() -> None:
    while _spare:
        with _spare.pop() as process:
            process.kill()


def worker_process() -> "subprocess.Popen[bytes]":
    return _spare.pop() if _spare else _start()


def _start() -> "subprocess.Popen[bytes]":
    # A session or group of its own keeps the terminal's Ctrl-C from it while it starts.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "rowmill.executors.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=os.name == "posix",
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
