"""rowmill serve"""

import argparse
import logging
import os
from collections.abc import Sequence

from rowmill.cli import flags
from rowmill.cli.main import DONE
from rowmill.engine.request import check_number
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.server.options import LOOPBACK, ServerOptions
from rowmill.server.service import Service

log = logging.getLogger(__name__)

WORKER_TIMEOUT = 120.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = ServerOptions("")
    add = parser.add_argument_group("HTTP").add_argument
    add("--host", default=LOOPBACK, help="default: %(default)s, this machine alone")
    add("--port", type=int, default=usual.port, help="default: %(default)s; 0 takes a free one")
    add("--api-key", metavar="KEY", help="require this bearer token (default: $ROWMILL_API_KEY)")

    about = "Text in, text out, with no authentication. The generation flags apply to it alone."
    add = parser.add_argument_group("TCP", about).add_argument
    add("--tcp-port", type=int, metavar="PORT", help="default: no TCP")
    add("--tcp-host", metavar="HOST", help=f"default: {LOOPBACK}, whatever --host is")
    add(
        "--tcp-idle-ms",
        type=float,
        default=usual.tcp_idle_ms,
        metavar="MS",
        help="the silence that ends a request (default: %(default)s)",
    )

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

    flags.add_model_flags(parser, named_adapters=True)
    flags.add_generation_flags(parser)

    add = parser.add_argument_group("limits").add_argument
    add("--batch-size", type=int, metavar="N", help="most sequences in a worker's step")
    for flag, unit, default, meaning in (
        ("--max-queue", "N", usual.max_queue, "most sequences running or waiting"),
        ("--max-connections", "N", usual.max_connections, "for each of HTTP and TCP"),
        ("--client-timeout", "S", usual.client_timeout, "to send a request, or to read on"),
        ("--drain-timeout", "S", usual.drain_timeout, "to finish the requests after SIGTERM"),
        ("--timeout", "S", WORKER_TIMEOUT, "for a worker's step, before it is restarted"),
    ):
        kind = int if unit == "N" else float
        add(
            flag, type=kind, default=default, metavar=unit, help=f"{meaning} (default: {default:g})"
        )


def main(args: argparse.Namespace) -> int:
    settings = flags.engine_settings(args, use="server")
    options = _options(args, settings)
    check_number("--timeout", args.timeout, 0.1, 86400)
    _check_role(args)

    from rowmill.executors.placement import replicas
    from rowmill.planning.fit import check_fits
    from rowmill.server.run import serve

    placed = replicas(settings, args.devices)
    check_fits(settings, [replica.device for replica in placed])
    if args.role == "prompt":
        from rowmill.cluster.address import Address
        from rowmill.cluster.prompt import serve_prompts

        serve_prompts(placed, Address(options.host, options.port), args.link_secret, args.timeout)
    else:
        serve(_service(args, placed), options)
    return DONE


def _service(args: argparse.Namespace, replicas: Sequence[EngineSettings]) -> Service:
    from rowmill.executors.protocol import WorkerSpec
    from rowmill.server.pooled import PoolService

    load = None
    if args.role == "decoder":
        from rowmill.cluster.decoder import decoder_loader

        load = decoder_loader(args.link, args.link_secret)
    return PoolService([WorkerSpec(replica, load) for replica in replicas], timeout=args.timeout)


def _check_role(args: argparse.Namespace) -> None:
    if args.role == "decoder" and not args.link:
        raise RefusedError("--role decoder needs --link HOST:PORT, a Prompt engine's address.")
    if args.role != "decoder" and args.link:
        raise RefusedError("--link needs --role decoder: a Decoder links to its Prompt engines.")
    if args.role is None and args.link_secret is not None:
        raise RefusedError("--link-secret needs --role. To guard the API, use --api-key.")
    if args.role == "prompt" and (args.tcp_port is not None or args.api_key is not None):
        raise RefusedError(
            "A Prompt engine serves only Decoders, so it takes no --tcp-port or --api-key. "
            "Give those to the Decoder, and guard the link with --link-secret."
        )


def _options(args: argparse.Namespace, settings: EngineSettings) -> ServerOptions:
    if args.tcp_port is None and args.tcp_host is not None:
        raise RefusedError("--tcp-host needs --tcp-port, which turns TCP on.")
    given = [name for name in flags.GENERATION if getattr(args, name) is not None]
    if args.tcp_port is None and given:
        log.warning(
            "--%s has no effect without --tcp-port: an HTTP request brings its own settings.",
            given[0].replace("_", "-"),
        )
    return ServerOptions(
        model=settings.model,
        adapters=tuple(settings.adapters),
        host=args.host,
        port=args.port,
        api_key=os.environ.get("ROWMILL_API_KEY") if args.api_key is None else args.api_key,
        tcp_host=LOOPBACK if args.tcp_host is None else args.tcp_host,
        tcp_port=args.tcp_port,
        tcp_idle_ms=args.tcp_idle_ms,
        tcp_sampling=flags.sampling(args),
        tcp_repeatable=args.seed is not None,
        max_connections=args.max_connections,
        max_queue=args.max_queue,
        client_timeout=args.client_timeout,
        drain_timeout=args.drain_timeout,
    )
