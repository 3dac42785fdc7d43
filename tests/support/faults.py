"""A mock engine that goes wrong on cue, inside a real worker process.

As a program, it is `rowmill` with that engine in place of the mock.
"""

import os
import sys
import time
from pathlib import Path

from rowmill.executors import mock
from rowmill.executors.mock import MockEngine, words

FOLDER = "ROWMILL_TEST_FAULTS"  # where the workers note what has already happened
PAUSE = "ROWMILL_TEST_PAUSE"  # seconds a step


def first_time(name):
    try:
        Path(os.environ[FOLDER], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class FaultyEngine(MockEngine):
    """A word in a row sets a fault off. Only `poison` and `meltdown` happen more than once."""

    def __init__(self, settings, labels=()):
        super().__init__(settings, labels)
        self.spinning = False
        first_time(f"{os.getpid()}.pid")

    def step(self):
        time.sleep(float(os.environ.get(PAUSE, 0)))
        if Path(os.environ[FOLDER], "meltdown").exists():
            os._exit(70)
        self.spinning = self.spinning or any(self.cue(r, "spin") for r in self._waiting)
        if self.spinning:
            return []
        return [result for result in super().step() if result is not None]

    def answer(self, request):
        if words("poison")[0] in request.prompt or self.cue(request, "meltdown"):
            os._exit(70)
        if self.cue(request, "crash"):
            import psutil

            psutil.Process().kill()
        if self.cue(request, "hang"):
            time.sleep(600)
        return None if self.cue(request, "vanish") else super().answer(request)

    def cue(self, request, word):
        return words(word)[0] in request.prompt and first_time(word)


if __name__ == "__main__":
    from support import faults

    from rowmill.cli.main import main

    mock.MockEngine = faults.FaultyEngine
    sys.exit(main())
