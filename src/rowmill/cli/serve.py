"""`rowmill serve`: the OpenAI API over HTTP, and plain text over TCP."""

import argparse
import logging
import os
import re
from dataclasses import replace

from rowmill.cli.flags import add_flags, keywords
from rowmill.cli.main import DONE
from rowmill.declarations import declared, flag
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.options import Options, group
from rowmill.server.options import ServerOptions

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("HTTP")
    parser.add_argument_group("TCP", "Text in, text out, with no authentication.")
    parser.add_argument_group("generation", "For TCP alone: an HTTP request brings its own.")
    add_flags(parser, declared(ServerOptions), ServerOptions)
    parser.add_argument_group("model").add_argument(
        "--adapter",
        dest="adapters",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a LoRA adapter that a request selects by giving NAME as its model; repeatable",
    )
    add_flags(parser, [name for name in group("generation", "model") if name != "adapter"])
    add = parser.add_argument_group("prefill split from decode").add_argument
    add(
        "--role",
        choices=("prompt", "decoder"),
        help="prompt: compute prompts for Decoders, on --host and --port; decoder: serve the API",
    )
    add(
        "--link",
        nargs="+",
        action="extend",
        metavar="HOST:PORT",
        help="a Decoder's Prompt engine; repeatable",
    )
    add(
        "--link-secret",
        metavar="SECRET",
        help="shared by linked engines, and needed beyond loopback (default: $ROWMILL_LINK_SECRET)",
    )
    add("--link-ca", metavar="F", help="link by TLS, and trust the PEM certificates in F")


def main(args: argparse.Namespace) -> int:
    options = Options.of(keywords(args, group("generation", "model")))
    settings = replace(options.engine_settings("server"), adapters=_adapters(args.adapters))
    server = _server_options(args, options, settings)
    _check_role(args)

    from rowmill.executors.placement import replicas
    from rowmill.planning.fit import check_fits

    placed = replicas(settings, options.devices)
    options = replace(options, devices=tuple(r.device for r in placed), timeout=server.timeout)
    check_fits(settings, options.devices)
    if args.role == "prompt":
        from rowmill.cluster.address import Address
        from rowmill.cluster.prompt import serve_prompts

        address = Address(server.host, server.port)
        serve_prompts(placed, address, args.link_secret, server.timeout, server.tls)
        return DONE

    from rowmill.planning.launch import open_pool
    from rowmill.server.run import serve
    from rowmill.server.service import Service

    load = None
    if args.role == "decoder":
        from rowmill.cluster.decoder import decoder_loader

        load = decoder_loader(args.link, args.link_secret, args.link_ca)
    serve(Service(open_pool(options, settings, load=load)), server)
    return DONE


def _adapters(pairs: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        if not re.fullmatch("[^=]+=.+", pair):
            raise RefusedError(f"--adapter takes NAME=PATH here, as in --adapter mine={pair}")
        name, _, path = pair.partition("=")
        if name in adapters:
            raise RefusedError(f"Two adapters are named {name!r}. Give each its own name.")
        adapters[name] = path
    return adapters


def _check_role(args: argparse.Namespace) -> None:
    if args.role == "decoder" and not args.link:
        raise RefusedError("--role decoder needs --link HOST:PORT, a Prompt engine's address.")
    if args.role != "decoder" and args.link:
        raise RefusedError("--link needs --role decoder: a Decoder links to its Prompt engines.")
    if args.role != "decoder" and args.link_ca is not None:
        raise RefusedError("--link-ca needs --role decoder. To listen by TLS, use --tls-cert.")
    if args.role is None and args.link_secret is not None:
        raise RefusedError("--link-secret needs --role. To guard the API, use --api-key.")
    if args.role == "prompt" and (args.tcp_port is not None or args.api_key is not None):
        raise RefusedError(
            "A Prompt engine serves only Decoders, so it takes no --tcp-port or --api-key. "
            "Give those to the Decoder, and guard the link with --link-secret."
        )


def _server_options(
    args: argparse.Namespace, options: Options, settings: EngineSettings
) -> ServerOptions:
    if args.tcp_port is None and args.tcp_host is not None:
        raise RefusedError("--tcp-host needs --tcp-port, which turns TCP on.")
    if args.tcp_port is None and (idle := options.given(*group("generation"))):
        log.warning(
            "%s has no effect without --tcp-port: an HTTP request brings its own settings.",
            flag(next(iter(idle))),
        )
    given = keywords(args, declared(ServerOptions))
    given.setdefault("api_key", os.environ.get("ROWMILL_API_KEY"))
    return ServerOptions(
        model=settings.model,
        adapters=tuple(settings.adapters),
        tcp_sampling=options.sampling(),
        tcp_repeatable="seed" in options.named,
        **given,
    )
