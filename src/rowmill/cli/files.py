"""The words that name a command's inputs and its output."""

import argparse
from pathlib import Path

from rowmill.declarations import declared, flag
from rowmill.errors import RefusedError
from rowmill.formats.source import format_of
from rowmill.options import Options


def add_input(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("input", nargs="*", metavar="INPUT", help="files, folders or globs; - is standard input")
    add("--input", dest="input_flag", action="append", metavar="INPUT", help="the same as INPUT")


def add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUTPUT", help="its extension gives the format (default: stdout)")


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
        _refuse_swallowed_input(args)
    return paths


def _refuse_swallowed_input(args: argparse.Namespace) -> None:
    """A flag of several values, such as --labels, also takes an input that follows it."""
    for name in (name for name, option in declared(Options).items() if option.many):
        for value in (getattr(args, name, None) or [])[1:]:
            if _names_a_file(value):
                raise RefusedError(
                    f"There is no input: {flag(name)} took {value} as one of its values. "
                    f"Put the input first, or write --input {value}"
                )


def _names_a_file(value: str) -> bool:
    try:
        return value == "-" or format_of(Path(value)) is not None or Path(value).is_file()
    except (OSError, ValueError):
        return False
