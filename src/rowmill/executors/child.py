"""The program that a local worker process runs. Its standard input and output are its pipes."""

import importlib
import io
import os
import pickle
import signal
import sys
import threading
import traceback
from typing import IO, NoReturn

from rowmill.executors.protocol import GREETING, WorkerMessage
from rowmill.executors.worker import Inbox, work
from rowmill.interpreter import tune_for_rows

_PR_SET_PDEATHSIG = 1
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_PARENT_GONE = (EOFError, OSError, pickle.UnpicklingError)  # the last, if it went in mid-message
# What most workers need. None brings NumPy, which must wait for the number of threads.
_LIKELY = ("tasks.prompt", "text.prompts", "models.hub", "executors.cores", "engine.scheduler")


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    _die_with_parent()
    commands, messages = _take_pipes()
    lock = threading.Lock()

    def emit(message: WorkerMessage) -> None:
        try:
            with lock:
                messages.write(pickle.dumps(message))
                messages.flush()
        except OSError:
            os._exit(0)

    try:
        messages.write(GREETING)
        messages.flush()
        _import_while_waiting(commands)
        spec = pickle.load(commands)
    except _PARENT_GONE:
        os._exit(0)
    if spec.settings.threads is not None:  # NumPy and PyTorch read these as they are imported
        os.environ.update(dict.fromkeys(_THREAD_SETTINGS, str(spec.settings.threads)))
    if spec.settings.use == "server":  # a service manager signals every process; the parent drains
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    else:
        tune_for_rows()
    inbox = Inbox()
    threading.Thread(target=_listen, args=(commands, inbox), daemon=True).start()
    work(spec, inbox, emit)
    os._exit(0)  # tearing the interpreter down would only keep the parent waiting


def _import_while_waiting(commands: io.BufferedReader) -> None:
    """A command's first worker starts before its parent has anything to say."""
    (waiting := threading.Thread(target=commands.peek, daemon=True)).start()
    for name in _LIKELY:
        if waiting.is_alive():
            importlib.import_module(f"rowmill.{name}")
    waiting.join()


def _die_with_parent() -> None:
    """`_listen` sees to this everywhere. Linux also ends a worker that is stopped or stuck in C."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def _take_pipes() -> tuple[io.BufferedReader, IO[bytes]]:
    """Move the pipes out of reach of libraries that print, or that read standard input."""
    commands, messages = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing if sys.stderr is None else 2, 1)
    return commands, messages


def _listen(commands: IO[bytes], inbox: Inbox) -> NoReturn:
    try:
        while True:
            inbox.put(pickle.load(commands))
    except _PARENT_GONE:
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main()
