"""`rowmill run`: a file in, the same rows out with the model's answers."""

import argparse
from pathlib import Path

from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.declarations import declared, flag
from rowmill.errors import RefusedError
from rowmill.formats.source import format_of
from rowmill.jobs.run import run
from rowmill.options import JOB, Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUTPUT", help="its extension gives the format (default: stdout)")
    add_flags(parser, JOB)


def add_input(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("input", nargs="*", metavar="INPUT", help="files, folders or globs; - is standard input")
    add("--input", dest="input_flag", action="append", metavar="INPUT", help="the same as INPUT")


def input_path(args: argparse.Namespace) -> str | None:
    """For a command that takes one."""
    if len(paths := input_paths(args) or []) > 1:
        raise RefusedError("This command takes one input. Name the folder, or a glob in quotes.")
    return paths[0] if paths else None


def input_paths(args: argparse.Namespace) -> list[str] | None:
    if args.input and args.input_flag:
        raise RefusedError(
            f"There are two inputs, {args.input[0]} and --input {args.input_flag[0]}. "
            "To read both, name them one after the other, without --input."
        )
    paths: list[str] | None = args.input or args.input_flag
    if paths is None and args.sample is None:
        for name in (name for name, option in declared(Options).items() if option.many):
            for value in (getattr(args, name, None) or [])[1:]:
                if _names_a_file(value):
                    raise RefusedError(
                        f"There is no input: {flag(name)} took {value} as one of its values. "
                        f"Put the input first, or write --input {value}"
                    )
    return paths


def _names_a_file(value: str) -> bool:
    try:
        return value == "-" or format_of(Path(value)) is not None or Path(value).is_file()
    except (OSError, ValueError):
        return False


def main(args: argparse.Namespace) -> int:
    report = run(input_paths(args), args.output, **keywords(args))
    return ERROR_ROWS if report.failed_rows else DONE
