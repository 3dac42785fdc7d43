"""`rowmill run`: a file in, the same rows out with the model's answers."""

import argparse

from rowmill.cli.files import add_input, add_output, input_paths
from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.jobs.run import run
from rowmill.options import JOB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add_output(parser)
    add_flags(parser, JOB)


def main(args: argparse.Namespace) -> int:
    report = run(input_paths(args), args.output, **keywords(args))
    return ERROR_ROWS if report.failed_rows else DONE
