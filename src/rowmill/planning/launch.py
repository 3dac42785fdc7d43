"""From options to an executor: places the replicas, checks that they fit, and starts them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from rowmill.engine.protocol import Stepper
from rowmill.engine.settings import EngineSettings
from rowmill.executors import mock
from rowmill.executors.executor import Executor
from rowmill.executors.placement import replicas
from rowmill.executors.pool import Pool
from rowmill.executors.process import ProcessLink
from rowmill.executors.protocol import Launch, Loader, WorkerSpec
from rowmill.executors.spawning import end_spare
from rowmill.executors.supervisor import BATCH_POLICY, SERVER_POLICY, Supervisor
from rowmill.models.hub import on_disk, pin
from rowmill.options import Options


@contextmanager
def open_pool(
    options: Options,
    settings: EngineSettings,
    *,
    labels: Sequence[str] = (),
    load: Loader | None = None,
) -> Iterator[Executor]:
    """Workers on this machine or on Ray, or an endpoint. `labels` are the job's, if it has any.

    They import their libraries at once, and load nothing until the first call for events. So a
    caller can check its input meanwhile, and then call `check_pool_fits`.
    """
    if options.url is not None or options.ray is not None:
        end_spare()
    if options.url is not None:
        from rowmill.openai.remote.engine import RemoteExecutor

        with closing(RemoteExecutor(options, labels)) as remote:
            yield remote
        return
    devices = options.devices or (["cpu"] if options.mock else None)
    if not options.mock:
        settings = _pinned(settings, remote=options.ray is not None)
    launch: Launch = ProcessLink
    with ExitStack() as stack:
        if options.ray is None:
            placed = replicas(settings, devices)
        else:
            from rowmill.executors.ray import RayLink, open_cluster
            from rowmill.executors.ray_neighbours import Neighbours

            cluster = open_cluster(options.ray, options.workers, settings, devices)
            placed, load = stack.enter_context(cluster), load_if_it_fits
            launch = partial(RayLink, Neighbours())
        if options.mock:
            load = partial(mock.MockEngine, labels=labels)
        specs = [WorkerSpec(replica, load) for replica in placed]
        pool = Pool(specs, launch=launch, timeout=options.timeout, load_in_turn=options.ray is None)
        policy = SERVER_POLICY if settings.use == "server" else BATCH_POLICY
        yield Supervisor(stack.enter_context(closing(pool)), policy)


def _pinned(settings: EngineSettings, *, remote: bool) -> EngineSettings:
    """So that every worker, and every restart, loads the same commit.

    Here, what is not cached yet needs no pin: the first worker's download fixes it for the others.
    """

    def pinned(name: str) -> str:
        return pin(name, remote=remote) if remote or on_disk(name) else name

    adapter = settings.adapter and pinned(settings.adapter)
    return replace(settings, model=pinned(settings.model), adapter=adapter)


def check_pool_fits(options: Options, settings: EngineSettings, executor: Executor) -> None:
    """A worker on Ray checks its own machine, as it loads."""
    if not options.mock and options.ray is None and options.url is None:
        from rowmill.planning.fit import check_fits

        check_fits(settings, [worker.device for worker in executor.workers])


@contextmanager
def open_loaded(
    options: Options, settings: EngineSettings, *, labels: Sequence[str] = ()
) -> Iterator[Executor]:
    """A model that is ready: in this process, or on several devices in a pool."""
    from rowmill.executors.local import LocalExecutor

    first, *others = replicas(settings, ["cpu"] if options.mock else options.devices)
    if others or options.ray is not None:
        with open_pool(options, settings, labels=labels) as executor:
            check_pool_fits(options, settings, executor)
            while any(worker.state == "loading" for worker in executor.workers):
                executor.events()
            yield executor
    else:
        engine = mock.MockEngine(first, labels) if options.mock else load_if_it_fits(first)
        with closing(LocalExecutor(engine, first.device)) as executor:
            yield executor


def load_if_it_fits(settings: EngineSettings) -> Stepper:
    from rowmill.executors.loader import load_engine
    from rowmill.planning.fit import check_fits

    check_fits(settings, [settings.device] * (1 + settings.neighbours * (settings.device == "cpu")))
    return load_engine(settings)
