"""Workers as actors on a Ray cluster. Ray places them and carries their messages."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from rowmill.checks import check_integer
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.cores import usable_cores
from rowmill.executors.protocol import (
    Command,
    Deliver,
    Ended,
    Load,
    Ready,
    WorkerMessage,
    WorkerSpec,
)
from rowmill.executors.ray_neighbours import Neighbours
from rowmill.executors.ray_sizing import RayNode, divide
from rowmill.executors.worker import Inbox, drain, work
from rowmill.extras import require
from rowmill.paths import expanded

log = logging.getLogger(__name__)

MAX_WORKERS = 4096
CONNECT_SECONDS = 10.0
PLACING_SECONDS = 30.0  # after this long without room, a worker says that it is waiting
GATHER_SECONDS = 5.0  # a worker waits this long to learn where the others are, before it loads
_ADDRESS = re.compile(r"(?:ray://)?\[?([\w.:-]+?)\]?:([0-9]{1,5})", re.ASCII)


@contextmanager
def open_cluster(
    address: str,
    workers: int | None,
    settings: EngineSettings,
    devices: Sequence[str] | None = None,
) -> Iterator[tuple[EngineSettings, ...]]:
    """The replicas to start. `devices` picks only their kind: by default GPUs, if there are any."""
    if workers is not None:
        check_integer("--workers", workers, 1, MAX_WORKERS)
    kinds = {device.partition(":")[0] for device in devices or ()}
    if len(kinds) > 1 or kinds - {"cpu", "cuda"}:
        raise RefusedError("With --ray, --devices is cpu or cuda. Ray picks the devices.")
    settings = replace(
        settings,
        model=_from_anywhere(settings.model),
        adapter=settings.adapter and _from_anywhere(settings.adapter),
    )
    ray = require("ray", extra="ray", purpose="--ray")
    with _connected(ray, address, max(usable_cores(), (workers or 1) * (settings.threads or 1))):
        nodes = [
            RayNode(int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))
            for node in ray.nodes()
            if node["Alive"]
        ]
        if address == "local" and "cuda" in kinds and not any(node.gpus for node in nodes):
            raise RefusedError("Ray finds no GPU on this machine. Use --devices cpu.")
        yield divide(nodes, workers, settings, kinds.pop() if kinds else None)


def _from_anywhere(model: str) -> str:
    """A worker has another working directory."""
    with suppress(OSError):
        if (path := expanded(model)).exists():
            return str(path.absolute())
    return model


@contextmanager
def _connected(ray: Any, address: str, local_cores: int) -> Iterator[None]:
    if ray.is_initialized():
        log.info("Using the Ray cluster to which this program is already connected.")
        yield
        return
    options: dict[str, object] = {}
    if address == "local":
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        options = {"include_dashboard": False, "num_cpus": local_cores}
    elif address != "auto":
        _check_reachable(address)
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:  # what Ray relays from its workers would land on standard output, among the rows
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            raise RefusedError(
                f"Cannot join the Ray cluster {address!r}: {error} "
                "Start one with `ray start --head`, or use --ray local."
            ) from error
        if on_main_thread and handler is not None:  # Ray puts its own in place of the job's
            signal.signal(signal.SIGTERM, handler)
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    if (match := _ADDRESS.fullmatch(address)) is None or int(match[2]) > 65535:
        raise RefusedError(
            f"--ray takes auto, local, HOST:PORT or ray://HOST:PORT, not {address!r}."
        )
    try:
        socket.create_connection((match[1], int(match[2])), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise RefusedError(
            f"No Ray cluster answers at {address} ({error}). Give the address that "
            "`ray start --head` printed, or use --ray local."
        ) from error


class RowmillWorker:
    """The actor. It runs the loop that a local worker runs, with queues in place of pipes."""

    def __init__(self, spec: WorkerSpec) -> None:
        if spec.settings.threads is not None:  # Ray counts a core's two hyperthreads as two CPUs
            threads = min(spec.settings.threads, usable_cores())
            spec = replace(spec, settings=replace(spec.settings, threads=threads))
        self._inbox = Inbox()
        self._outbox: SimpleQueue[WorkerMessage] = SimpleQueue()
        threading.Thread(
            target=work, args=(spec, self._inbox, self._outbox.put), daemon=True
        ).start()

    def node(self) -> str:
        return str(require("ray", extra="ray", purpose="--ray").get_runtime_context().get_node_id())

    def send(self, commands: Sequence[Command]) -> None:
        self._inbox.put(commands)

    def receive(self) -> list[WorkerMessage]:
        """Waits for one at least. A worker that is alive has a heartbeat."""
        return drain(self._outbox)


class RayLink:
    """A Link. One call at a time goes each way, to keep order."""

    def __init__(self, neighbours: Neighbours, spec: WorkerSpec, deliver: Deliver) -> None:
        self._neighbours = neighbours
        neighbours.note(self)
        self._ray = require("ray", extra="ray", purpose="--ray")
        self._device = spec.settings.device
        self._outbox: SimpleQueue[Sequence[Command] | None] = SimpleQueue()
        self._ended = threading.Event()
        # Ray restarts no actor by itself: it would come back without its rows, and look alive.
        self._actor = (
            self._ray.remote(RowmillWorker)
            .options(
                num_cpus=(spec.settings.threads or 1) if self._device == "cpu" else 0,
                num_gpus=int(self._device != "cpu"),
                max_concurrency=2,
                scheduling_strategy="SPREAD",
            )
            .remote(spec)
        )
        self._reader = threading.Thread(target=self._read, args=(deliver,), daemon=True)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._reader.start()
        self._writer.start()

    def send(self, commands: Sequence[Command]) -> None:
        if self._reader.is_alive():
            self._outbox.put(commands)

    def end(self, grace: float) -> None:
        self._reader.join(grace)
        if not self._ended.is_set():
            self._ended.set()
            self._outbox.put(None)
            with suppress(Exception):  # the cluster itself may be gone
                self._ray.kill(self._actor)
            for thread in (self._reader, self._writer):  # Ray must not be used once it shuts down
                thread.join(1.0)

    def _read(self, deliver: Deliver) -> None:
        try:
            call = self._actor.node.remote()
            self._await_placement(call)
            self._neighbours.note(self, self._result(call))
            while True:
                for message in self._result(self._actor.receive.remote()):
                    if isinstance(message, Ready | Ended):
                        self._neighbours.forget(self)
                    deliver(message)
                    if isinstance(message, Ended):
                        return
        except Exception as error:
            self._neighbours.forget(self)
            deliver(Ended(_describe(error)))

    def _write(self) -> None:
        with suppress(Exception):  # the reader meets the same failure, and reports it
            while None not in (batches := drain(self._outbox)):
                commands = [command for batch in batches for command in batch or ()]
                if isinstance(commands[0], Load):
                    commands[0] = Load(self._neighbours.beside(self, GATHER_SECONDS))
                self._result(self._actor.send.remote(commands))

    def _await_placement(self, call: Any) -> None:
        with suppress(TimeoutError):
            self._result(call, PLACING_SECONDS)
            return
        log.warning("A worker (%s) is waiting for Ray to find room for it.", self._device)

    def _result(self, call: Any, seconds: float = float("inf")) -> Any:
        """Like `ray.get`, but it gives up once the link has ended."""
        while not self._ended.is_set():
            try:
                return self._ray.get(call, timeout=0.25)
            except self._ray.exceptions.GetTimeoutError:
                if (seconds := seconds - 0.25) <= 0:
                    raise TimeoutError from None
        raise EOFError


def _describe(error: Exception) -> str:
    """Ray's message is many lines long, and its last names the cause."""
    lines = str(error).strip().splitlines() or [""]
    if "No module named 'rowmill" in str(error):
        return "its node has no rowmill. Install the same release on every node"
    return f"Ray reports {type(error).__name__}: {lines[-1].strip()[:300]}"
