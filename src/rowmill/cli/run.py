"""`rowmill run`: a file in, the same rows out with the model's answers."""

import argparse
from pathlib import Path

from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.declarations import declared, flag
from rowmill.errors import RefusedError
from rowmill.formats.source import format_of
from rowmill.interpreter import tune_for_rows
from rowmill.jobs.run import run
from rowmill.options import JOB, Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUTPUT", help="its extension gives the format (default: stdout)")
    add_flags(parser, JOB)


def add_input(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("input", nargs="?", metavar="INPUT", help="a file of rows, or - for standard input")
    add("--input", dest="input_flag", metavar="INPUT", help="the same as INPUT")


def input_path(args: argparse.Namespace) -> str | None:
    if args.input is not None and args.input_flag is not None:
        raise RefusedError(f"There are two inputs, {args.input} and {args.input_flag}. Give one.")
    path: str | None = args.input_flag if args.input is None else args.input
    if path is None and args.sample is None:
        for name in (name for name, option in declared(Options).items() if option.many):
            for value in (getattr(args, name, None) or [])[1:]:
                if _names_a_file(value):
                    raise RefusedError(
                        f"There is no input: {flag(name)} took {value} as one of its values. "
                        f"Put the input first, or write --input {value}"
                    )
    return path


def _names_a_file(value: str) -> bool:
    try:
        return value == "-" or format_of(Path(value)) is not None or Path(value).is_file()
    except (OSError, ValueError):
        return False


def main(args: argparse.Namespace) -> int:
    tune_for_rows()
    report = run(input_path(args), args.output, **keywords(args))
    return ERROR_ROWS if report.failed_rows else DONE
