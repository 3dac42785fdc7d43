"""Picks the command, and turns what goes wrong into a message and an exit status."""

import argparse
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.spawning import spare_process
from rowmill.interpreter import tune_for_rows

DONE = 0
FAILED = 1
REFUSED = 2
ERROR_ROWS = 3
INTERRUPTED = 130

COMMANDS = {
    "run": "Run a model over every row of a file, and write the results in order.",
    "eval": "Measure models on rows whose answers are known.",
    "embed": "Add an embedding to every row of a file.",
    "serve": "Serve a model over the OpenAI API, and as plain text over TCP.",
    "ask": "Ask many questions about the same documents.",
    "plan": "Say whether a model will fit, and how long it will take. Loads no weights.",
    "sweep": "Time a prompt against the number of samples, and explain the result.",
}
_JOBS = ("run", "eval", "embed", "ask")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    is_job = argv is None and len(words) > 1 and words[0] in _JOBS and "--help" not in words
    with _messages_on_stderr(), _job_process() if is_job else nullcontext():
        try:
            return _dispatch(words)
        except RowmillError as error:
            print(f"rowmill: error: {error}", file=sys.stderr)
            return REFUSED if isinstance(error, RefusedError) else FAILED
        except KeyboardInterrupt:
            print("rowmill: interrupted.", file=sys.stderr)
            return INTERRUPTED
        except BrokenPipeError:
            # The reader left, as `head` does. Python would complain again as it flushes on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return FAILED


@contextmanager
def _job_process() -> Iterator[None]:
    with spare_process():
        tune_for_rows()
        yield
    gc.freeze()  # the exit would scan every module's objects


def _dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rowmill",
        description="Run a language model over every row of a file.",
        epilog="For a command's flags: rowmill COMMAND --help",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in COMMANDS.items()
    }
    if words and words[0] in COMMANDS:
        command = importlib.import_module(f"rowmill.cli.{words[0]}")
        command.add_arguments(parsers[words[0]])
        status: int = command.main(parsers[words[0]].parse_args(words[1:]))
        return status
    if parser.parse_args(words).version:
        from importlib.metadata import version

        print(f"rowmill {version('rowmill')}")
        return DONE
    parser.print_help(sys.stderr)
    return REFUSED


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each message, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    logger = logging.getLogger("rowmill")
    handler, level = _StderrHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if os.environ.get("ROWMILL_DEBUG") else logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
