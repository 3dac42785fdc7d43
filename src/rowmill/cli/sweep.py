"""`rowmill sweep`: time against the number of samples, measured and explained."""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE
from rowmill.console import show
from rowmill.declarations import flag
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.options import Options, group
from rowmill.planning.hardware import EXAMPLE, GPUS, Hardware, parse_hardware
from rowmill.planning.subject import find_network
from rowmill.planning.sweep.outcome import Sweep
from rowmill.planning.sweep.plot import check_plot, write_plot
from rowmill.planning.sweep.run import sweep_here, sweep_server
from rowmill.planning.sweep.trial import Trial, counts_of

COUNTS = (1, 16, 32, 64)
PROMPT_TOKENS = 2048
_LOCAL_ONLY = ("devices", "threads", "backend", "adapter", "cache_memory", "batch_size")
_REMOTE_ONLY = ("api_key", "served_model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", nargs="+", type=int, default=COUNTS, metavar="N", help="default: 1 16 32 64")
    add("--prompt-tokens", type=int, metavar="N", help="default: 2048, or what the context allows")
    add("--new-tokens", type=int, default=64, metavar="N", help="for each sample (default: 64)")
    add("--distinct", action="store_true", help="n different prompts, not n samples of one")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1, at temperature 1")
    add(
        "--hardware",
        metavar="NAME",
        help=f"the GPU behind --url, or one to compare with: {', '.join(GPUS)}, or as {EXAMPLE}",
    )
    add("--plot", type=Path, metavar="F", help="draw the points and the roofline: png, svg or pdf")
    add("--json", action="store_true", help="print JSON in place of the table")
    add = parser.add_argument_group(
        "a server, whose first model is the default --model"
    ).add_argument
    add("--url", metavar="U", help="an OpenAI-compatible server, as in http://localhost:8000/v1")
    add("--api-key", metavar="KEY", help="its bearer token (default: $ROWMILL_API_KEY)")
    add("--served-model", metavar="NAME", help="its name for the model, if that is not --model")
    add_flags(parser, group("model"))


def main(args: argparse.Namespace) -> int:
    for name in _LOCAL_ONLY if args.url is not None else _REMOTE_ONLY:
        if getattr(args, name) is not None:
            fault = "needs --url" if args.url is None else "cannot change the server at --url"
            raise RefusedError(f"{flag(name)} {fault}. Leave it out.")
    counts = counts_of(args.n)
    hardware = None if args.hardware is None else parse_hardware(args.hardware)
    if args.plot:
        check_plot(args.plot)
    outcome = (_here if args.url is None else _on_server)(args, counts, hardware)
    show((json.dumps(outcome.to_json(), indent=2) if args.json else outcome.to_text()) + "\n")
    if args.plot:
        write_plot(outcome, args.plot)
    return DONE


def _settings(args: argparse.Namespace) -> EngineSettings:
    return Options.of(keywords(args, group("model"))).engine_settings()


def _trial(args: argparse.Namespace, context: int | None) -> Trial:
    tokens = args.prompt_tokens
    if tokens is None:
        tokens = PROMPT_TOKENS if context is None else min(PROMPT_TOKENS, context - args.new_tokens)
        tokens = max(1, tokens)
    return Trial(tokens, args.new_tokens, args.distinct, args.top_p)


def _here(args: argparse.Namespace, counts: list[int], hardware: Hardware | None) -> Sweep:
    settings = _settings(args)
    trial = _trial(args, find_network(settings.model).shape.context)
    return sweep_here(settings, args.devices, trial, counts, hardware)


def _on_server(args: argparse.Namespace, counts: list[int], hardware: Hardware | None) -> Sweep:
    from rowmill.planning.sweep.remote import RemoteTarget  # late, since httpx2 is slow to import

    settings = _settings(args)
    _trial(args, None)  # bad flags are refused before any request
    key = os.environ.get("ROWMILL_API_KEY") if args.api_key is None else args.api_key
    target = RemoteTarget(args.url, args.served_model or args.model, key)
    if not (args.served_model and args.model):  # with both, --model gives the model's shape
        settings = replace(settings, model=target.base_model)
    return sweep_server(target, settings, _trial(args, target.context), counts, hardware)
