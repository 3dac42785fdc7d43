"""The flags that several commands share, and the values that they become."""

import argparse
import re
from typing import Any

from rowmill.engine.request import Sampling
from rowmill.engine.settings import BACKENDS, DEFAULT_MODEL, PRECISIONS, EngineSettings, Use
from rowmill.errors import RefusedError
from rowmill.jobs.options import GENERATION as GENERATION
from rowmill.sizes import parse_size


def size(text: str) -> int:
    """An argparse type for sizes such as 2GB."""
    try:
        return parse_size(text)
    except RefusedError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_model_flags(parser: argparse.ArgumentParser, *, named_adapters: bool = False) -> None:
    """With `named_adapters`, --adapter is NAME=PATH and can be repeated, as a server needs."""
    add = parser.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_MODEL, metavar="ID_OR_DIR", help="default: %(default)s")
    add(
        "--devices",
        nargs="+",
        action="extend",
        metavar="D",
        help="cpu or cuda:N, one worker for each (default: every usable GPU, else one CPU worker)",
    )
    add(
        "--threads", type=int, metavar="N", help="for each CPU worker (default: its share of cores)"
    )
    add("--cache-memory", type=size, metavar="SIZE", help="most KV cache a worker takes, as in 2GB")
    add("--precision", choices=PRECISIONS, help="default: int8 on a CPU, 16 bits on a GPU")
    add("--backend", choices=BACKENDS, help="default: the fastest that can run the model")
    if named_adapters:
        add(
            "--adapter",
            dest="adapters",
            action="append",
            metavar="NAME=PATH",
            help="a LoRA adapter that a request selects by giving NAME as its model; repeatable",
        )
    else:
        add("--adapter", metavar="PATH", help="a LoRA adapter (folder or Hub id) to merge")


def engine_settings(args: argparse.Namespace, *, use: Use = "job") -> EngineSettings:
    """The device is left at its default: `workers.placement.replicas` makes one for each."""
    return EngineSettings(
        model=args.model,
        backend=args.backend,
        precision=args.precision,
        threads=args.threads,
        cache_memory=args.cache_memory,
        batch_size=getattr(args, "batch_size", None),
        adapter=getattr(args, "adapter", None),
        adapters=_named_adapters(getattr(args, "adapters", None) or []),
        use=use,
    )


def _named_adapters(pairs: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        if not re.fullmatch("[^=]+=.+", pair):
            raise RefusedError(f"--adapter takes NAME=PATH here, as in --adapter mine={pair}")
        name, _, path = pair.partition("=")
        if name in adapters:
            raise RefusedError(f"Two adapters are named {name!r}. Give each its own name.")
        adapters[name] = path
    return adapters


def add_generation_flags(parser: argparse.ArgumentParser, *, max_new_tokens: int = 256) -> None:
    """A flag that is not given is None, so that a command can tell."""
    parser.set_defaults(default_new_tokens=max_new_tokens)
    add = parser.add_argument_group("generation").add_argument
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {max_new_tokens}")
    add("--min-new-tokens", type=int, metavar="N", help="allow no end token before N tokens")
    add("--temperature", type=float, metavar="T", help="default: 0, the likeliest token")
    add("--top-p", type=float, metavar="P", help="draw among the likeliest tokens that sum to P")
    add("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats")
    add("--stop", nargs="+", action="extend", metavar="TEXT", help="end the output before TEXT")
    add("--seed", type=int, metavar="N", help="default: 0")


def sampling(args: argparse.Namespace, **others: Any) -> Sampling:
    """`others` are further fields of Sampling, such as `n`."""
    given = {name: value for name in GENERATION if (value := getattr(args, name)) is not None}
    given["stop"] = tuple(given.get("stop", ()))
    given.setdefault("max_new_tokens", max(args.default_new_tokens, args.min_new_tokens or 0))
    return Sampling(**(given | others))
