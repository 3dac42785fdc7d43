"""`rowmill plan`: will it fit, and how long will it take? No weights are loaded."""

import argparse
import json
from dataclasses import replace

from rowmill.checks import check_integer
from rowmill.cli.files import add_input, input_path
from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE
from rowmill.cli.plan_input import of_documents, of_rows
from rowmill.console import show
from rowmill.declarations import flag
from rowmill.documents.prompting import Inquiry
from rowmill.errors import RefusedError
from rowmill.options import Options, group
from rowmill.planning.hardware import EXAMPLE, GPUS, parse_hardware
from rowmill.planning.plan import make_plan
from rowmill.planning.plan_text import describe
from rowmill.planning.subject import find_network
from rowmill.planning.workload import PromptSpan, Workload

CONTEXT = 2048
DOCUMENTS = (".pdf", ".docx", ".html", ".htm", ".md", ".markdown")
# Here --question is a question to a document, as in `ask`.
_FLAGS = [
    name
    for name in group("input", "reading", "task", "generation", "model")
    if name not in ("question", "examples", "embedding_model")
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--hardware",
        metavar="NAME",
        help=f"plan for a GPU, not this machine: {', '.join(GPUS)}, or figures as in {EXAMPLE}",
    )
    add("--context", type=int, metavar="N", help=f"one prompt of N tokens (default: {CONTEXT})")
    add("--json", action="store_true", help="print JSON in place of the text")
    add_input(parser)
    add = parser.add_argument_group("questions, which make INPUT a document for `ask`").add_argument
    add("-q", "--question", action="append", default=[], help="repeat it for more")
    add("--questions", metavar="F", help="a file of them")
    add_flags(parser, _FLAGS)


def main(args: argparse.Namespace) -> int:
    path, options = input_path(args), Options.of(keywords(args, _FLAGS))
    hardware = None if args.hardware is None else parse_hardware(args.hardware)
    settings = options.engine_settings()
    network = find_network(settings.model)
    context = network.shape.context
    if args.context is not None:
        check_integer("--context", args.context, 1)
        if args.context > context:
            raise RefusedError(
                f"--context is {args.context:,}, and {settings.model} can attend to {context:,} "
                "tokens. Lower it, or use a model with a longer context."
            )
    notes: list[str] = []
    if args.question or args.questions or (path or "").lower().endswith(DOCUMENTS):
        found = of_documents(_inquiry(args, path, options), context, notes)
    elif path is None and options.sample is None:
        found = _one_prompt(args, options, context)
    else:
        found = of_rows(path, options, network.shape, notes)
    workload = replace(found, longest=max(found.longest, args.context or 0))
    plan = make_plan(network, settings, workload, args.devices, hardware)
    plan = replace(plan, notes=[*notes, *plan.notes])
    show((json.dumps(plan.to_json(), indent=2) if args.json else describe(plan)) + "\n")
    return DONE


def _one_prompt(args: argparse.Namespace, options: Options, context: int) -> Workload:
    if args.prompt is not None or args.prompt_file is not None:
        raise RefusedError("A prompt needs an input to fill it. Name one, or use --context alone.")
    asked = replace(options, schema=None).sampling()
    tokens = args.context or min(CONTEXT, max(context // 2, context - asked.max_new_tokens))
    span = PromptSpan(min(tokens, context - 1), 0 if args.labels else asked.max_new_tokens, asked.n)
    return Workload([span])


def _inquiry(args: argparse.Namespace, path: str | None, options: Options) -> Inquiry:
    if path is None:
        raise RefusedError("Questions need a document. Name it first: rowmill plan DOC -q ...")
    for name in options.given("prompt", "prompt_file", "labels", "schema", "n", "sample"):
        raise RefusedError(f"{flag(name)} is for a file of rows, and {path} is read as a document.")
    return Inquiry(options, [path], args.question, args.questions)
