"""A worker in a fresh local process, with a pair of pipes of its own."""

import pickle
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import IO

from rowmill.executors.protocol import GREETING, Command, Deliver, Ended, WorkerSpec
from rowmill.executors.spawning import worker_process


class ProcessLink:
    """A Link, and its class is a Launch. Each pipe has a thread, so that no caller waits on one.

    The child runs a module of ours, so the parent's script needs no `__main__` guard.
    """

    def __init__(self, spec: WorkerSpec, deliver: Deliver) -> None:
        self._outbox: SimpleQueue[WorkerSpec | Sequence[Command] | None] = SimpleQueue()
        self._outbox.put(spec)
        self._process: subprocess.Popen[bytes] | None = None
        started = threading.Event()
        # Linux signals a child when the thread that started it ends: so the reader starts it.
        self._reader = threading.Thread(
            target=self._read, args=(deliver, started), name="rowmill-link", daemon=True
        )
        self._reader.start()
        started.wait()

    def send(self, commands: Sequence[Command]) -> None:
        if self._reader.is_alive():
            self._outbox.put(commands)

    def end(self, grace: float) -> None:
        self._reader.join(grace)
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _read(self, deliver: Deliver, started: threading.Event) -> None:
        """Start the process, and deliver its messages until it ends."""
        try:
            process = self._process = worker_process()
        except OSError as error:
            deliver(Ended(f"its process could not be started ({error})"))
            return
        finally:
            started.set()
        assert process.stdin is not None and process.stdout is not None
        threading.Thread(target=self._write, args=(process.stdin,), daemon=True).start()
        try:
            with process.stdout as messages:
                next((line for line in messages if line.endswith(GREETING)), None)
                while True:
                    deliver(pickle.load(messages))
        except (EOFError, OSError, pickle.UnpicklingError):  # the last, if it died in mid-message
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            deliver(Ended(_describe_exit(process.wait())))
        except Exception as error:
            deliver(Ended(f"it sent something unreadable ({error!r})"))
        finally:
            self._outbox.put(None)

    def _write(self, commands: IO[bytes]) -> None:
        with suppress(OSError), commands:
            while (value := self._outbox.get()) is not None:
                commands.write(pickle.dumps(value))
                commands.flush()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"it was ended by {name}{hint}"
