"""`rowmill eval`: how right a model's labels are, on rows whose answers are known."""

import argparse
import json
from pathlib import Path

from rowmill.cli.eval_output import draw, to_text
from rowmill.cli.files import add_input, input_paths
from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.console import show
from rowmill.jobs.evaluation import evaluate
from rowmill.options import JOB, Options, group
from rowmill.planning.sweep.plot import check_plot

_FLAGS = [name for name in JOB if name == "strict" or name not in ("model", *group("output"))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--plot", type=Path, metavar="F", help="draw accuracy and calibration: png, svg or pdf")
    parser.add_argument_group("model").add_argument(
        "--model", action="append", metavar="MODEL", help="repeat it to compare models"
    )
    add_flags(parser, _FLAGS)


def main(args: argparse.Namespace) -> int:
    given = keywords(args, _FLAGS)
    each_model = [Options.of(given | {"model": model}) for model in args.model or [None]]
    if args.plot:
        check_plot(args.plot)
    results = evaluate(input_paths(args), each_model)
    text = json.dumps(results, indent=2) if args.json else to_text(results)
    show(text + "\n")
    if args.plot:
        draw(results, args.plot)
    return ERROR_ROWS if any(model["failed_rows"] for model in results["models"]) else DONE
