"""`rowmill embed`: a file in, the same rows out with an embedding of each."""

import argparse
from dataclasses import replace

from rowmill.cli.files import add_input, add_output, input_paths
from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.jobs.run import run_job
from rowmill.models.kinds import DEFAULT_EMBEDDING_MODEL
from rowmill.options import Options, group

_ALL = group("input", "reading", "output", "embedding", "model", "endpoint", "workers")
_IDLE = ("show_prompt", "mock", "model", "embedding_model")
_SHARED = [name for name in (*_ALL, "reuse") if name not in _IDLE]
_OWN = ("text_field", "prompt", "max_input_tokens", "model")  # whose help differs from `run`'s


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add_output(parser)
    add = parser.add_argument_group("embedding").add_argument
    add("--text-field", metavar="F", help="the text's field (default: the only one)")
    add("--prompt", metavar="T", help="the text to embed; {field} takes the row's value")
    add("--max-input-tokens", type=int, metavar="N", help="cut a text here (default: the model's)")
    parser.add_argument_group("model").add_argument(
        "--model",
        metavar="MODEL",
        default=DEFAULT_EMBEDDING_MODEL,
        help="a Hub id or a folder (default: %(default)s)",
    )
    add_flags(parser, _SHARED)


def main(args: argparse.Namespace) -> int:
    options = Options.of(keywords(args, names := (*_SHARED, *_OWN)), names)
    report = run_job(input_paths(args), args.output, replace(options, embed=True))
    return ERROR_ROWS if report.failed_rows else DONE
