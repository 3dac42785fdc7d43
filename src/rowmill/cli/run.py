"""`rowmill run`: a file in, the same rows out with the model's answers."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from rowmill.cli.flags import add_generation_flags, add_model_flags
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.errors import RefusedError
from rowmill.executors.pool import DEFAULT_TIMEOUT
from rowmill.formats.source import FORMATS, format_of
from rowmill.interpreter import tune_for_rows
from rowmill.jobs.options import LABEL_MODES, SAMPLE_ROWS, Options, flag
from rowmill.jobs.run import run
from rowmill.tasks.picking import PICKS

_MANY_VALUED = ("devices", "labels", "stop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_flags(parser)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUTPUT", help="its extension gives the format (default: stdout)")
    add("--output-prefix", metavar="P", help="goes before the names of the added fields")
    add("--report", metavar="F", help="write the run's figures to F, as JSON")
    add("--strict", action="store_true", help="refuse a file that has any bad row")
    add("--restart", action="store_true", help="drop an unfinished job's progress")
    add_prompt_flags(parser)
    add_generation_flags(parser)
    add_model_flags(parser)
    add = parser.add_argument_group("workers").add_argument
    add("--batch-size", type=int, metavar="N", help="most sequences in flight on a worker")
    add("--mock", action="store_true", help="answer by keywords, with no model, to try a job out")
    add("--ray", metavar="ADDRESS", help="run the workers on Ray: auto, local or an address")
    add("--workers", type=int, metavar="N", help="how many workers, with --ray")
    add(
        "--timeout",
        type=float,
        metavar="S",
        help=f"longest that a worker may go without a step (default: {DEFAULT_TIMEOUT:g} seconds)",
    )


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("input", nargs="?", metavar="INPUT", help="a file of rows, or - for standard input")
    add("--input", dest="input_flag", metavar="INPUT", help="the same as INPUT")
    add(
        "--sample",
        nargs="?",
        type=int,
        const=SAMPLE_ROWS,
        metavar="N",
        help="N generated reviews in place of an input (default: %(const)s)",
    )
    add("--limit", type=int, metavar="N", help="only the first N rows")
    add("--format", metavar="F", help=f"{', '.join(FORMATS)} (default: by the extension)")
    add("--encoding", metavar="E", help="such as utf-8 or cp1252 (default: detected)")
    add("--delimiter", metavar="C", help="between a table's cells (default: detected)")
    add("--header-row", type=int, metavar="N", help="the header's line, from 1; 0 for none")
    add("--sheet", metavar="NAME", help="of a workbook")


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("task (default: the sentiment of product reviews)").add_argument
    add("--prompt", metavar="T", help="{field} takes the row's value")
    add("--prompt-file", metavar="F", help="read the prompt from F")
    add("--system", metavar="T", help="the system message")
    add("--raw", action="store_true", help="skip the chat template")
    add("--text-field", metavar="F", help="the field for the built-in task (default: review)")
    add("--labels", nargs="+", action="extend", metavar="LABEL", help="the answers to choose from")
    add("--label-mode", choices=LABEL_MODES, help="score the labels (default), or generate text")
    add("--label-field", metavar="F", help="the true label, for accuracy (default: label)")
    add("--schema", type=Path, metavar="F", help="confine the output to the JSON Schema in F")
    add("--max-input-tokens", type=int, metavar="N", help="shorten the longest field to fit N")
    add("-n", type=int, metavar="N", help="samples for each row; needs --temperature")
    add("--pick", choices=PICKS, help="which sample becomes llm_output (default: first)")


def job_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The flags, as the keyword arguments of `rowmill.run`."""
    return {field.name: getattr(args, field.name, None) for field in fields(Options)}


def input_path(args: argparse.Namespace) -> str | None:
    if args.input is not None and args.input_flag is not None:
        raise RefusedError(f"There are two inputs, {args.input} and {args.input_flag}. Give one.")
    path: str | None = args.input_flag if args.input is None else args.input
    if path is None and args.sample is None:
        for name in _MANY_VALUED:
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
    report = run(input_path(args), args.output, **job_settings(args))
    return ERROR_ROWS if report.failed_rows else DONE
