"""`rowmill serve --role prompt`: replicas that compute prompts for any linked Decoder."""

import logging
import signal
import ssl
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from rowmill.cluster.address import Address
from rowmill.cluster.driver import Driver
from rowmill.cluster.listener import LinkServer, bind_port
from rowmill.cluster.signing import shared_secret
from rowmill.cluster.store import PromptStore
from rowmill.cluster.wire import difference, identify
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError

log = logging.getLogger(__name__)

EXPIRE_SECONDS = 30.0  # a serving Decoder that is alive asks for its prompts every second


def serve_prompts(
    replicas: Sequence[EngineSettings],
    address: Address,
    secret: str | None,
    step_timeout: float,
    tls: ssl.SSLContext | None = None,
) -> None:
    """Returns after SIGTERM or Ctrl-C. Decoders send unfinished prompts to another engine."""
    secret = shared_secret(secret)
    with ExitStack() as opened:
        port = opened.enter_context(bind_port(address, secret, tls))
        drivers = [opened.enter_context(closing(Driver(settings))) for settings in replicas]
        identity, *others = (identify(d.engine, d.settings, "Prompt", 0) for d in drivers)
        if any(difference(identity, other) for other in others):
            raise RefusedError(
                "These devices would run different backends or precisions, whose pages differ. "
                "Give a Prompt engine devices of one kind."
            )
        store = opened.enter_context(closing(PromptStore(drivers, EXPIRE_SECONDS, step_timeout)))
        listener = opened.enter_context(closing(LinkServer(port, secret, identity, store, tls)))
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        opened.callback(signal.signal, signal.SIGTERM, handler)
        with suppress(KeyboardInterrupt):
            scheme = "https" if tls else "http"
            log.info("Serving Decoders as a Prompt engine on %s://%s", scheme, listener.address)
            while True:
                time.sleep(60)  # on Windows, Ctrl-C interrupts a sleep but not a wait on a lock
