"""`rowmill ask`: many questions over the same documents."""

import argparse

from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE, ERROR_ROWS
from rowmill.documents.ask import ask
from rowmill.documents.prompting import Inquiry
from rowmill.options import Options, group

_FLAGS = (
    "report",
    "restart",
    "max_input_tokens",
    "encoding",
    "embedding_model",
    "examples",
    "label_field",
    *group("generation", "model"),
    "timeout",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("documents and questions").add_argument
    add("documents", nargs="+", metavar="DOC", help="PDF, Word, HTML or text; - is standard input")
    add("-q", "--question", action="append", default=[], help="repeat it for more questions")
    add("--questions", metavar="F", help='a question a line, or rows with a "question" field')
    add("--check", action="store_true", help="each question is a claim: yes, or a correction")
    add("--whole", action="store_true", help="refuse a document that is too long to be read whole")
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUT", help="its extension gives the format; - is JSON Lines")
    add_flags(parser, _FLAGS)


def main(args: argparse.Namespace) -> int:
    options = Options.of(keywords(args, _FLAGS))
    inquiry = Inquiry(
        options, args.documents, args.question, args.questions, args.check, args.whole
    )
    return ERROR_ROWS if ask(inquiry, args.output).failed_rows else DONE
