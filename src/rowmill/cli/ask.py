"""`rowmill ask`: many questions over the same documents."""

import argparse
from pathlib import Path

from rowmill.cli.flags import add_generation_flags, add_model_flags, engine_settings, sampling
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.documents.ask import ask
from rowmill.documents.inquiry import NEW_TOKENS, Inquiry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("documents and questions").add_argument
    add("documents", nargs="+", metavar="DOC", help="PDF, text or Markdown; - is standard input")
    add("-q", "--question", action="append", default=[], help="repeat it for more questions")
    add("--questions", metavar="F", help='a question a line, or rows with a "question" field')
    add(
        "--check", action="store_true", help="each question is a claim: yes, or no and a correction"
    )
    add("--whole", action="store_true", help="refuse a document that is too long to be read whole")
    add(
        "--max-input-tokens",
        type=int,
        metavar="N",
        help="longest prompt; past it, passages are chosen (default: the model's context)",
    )
    add("--encoding", metavar="E", help="of text documents, such as cp1251 (default: detected)")
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUT", help="its extension gives the format; - is JSON Lines")
    add("--report", type=Path, metavar="F", help="write the run's figures to F, as JSON")
    add_generation_flags(parser, max_new_tokens=NEW_TOKENS)
    add_model_flags(parser)


def main(args: argparse.Namespace) -> int:
    inquiry = Inquiry(
        documents=args.documents,
        questions=args.question,
        questions_file=args.questions,
        check=args.check,
        whole=args.whole,
        max_input_tokens=args.max_input_tokens,
        encoding=args.encoding,
        output=args.output,
        report=args.report and args.report.expanduser(),
        settings=engine_settings(args),
        devices=args.devices,
        sampling=sampling(args),
    )
    return ERROR_ROWS if ask(inquiry).failed_rows else DONE
