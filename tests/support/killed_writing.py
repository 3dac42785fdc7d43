"""As a program, `rowmill` that is killed once every row is in the journal."""

import sys

import psutil

from rowmill.cli.main import main
from rowmill.jobs.sink import Sink

if __name__ == "__main__":
    Sink.finish = lambda *_: psutil.Process().kill()
    sys.exit(main())
