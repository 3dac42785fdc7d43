"""Starts a job's workers: on this machine or on Ray, with a model or with the mock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from rowmill.engine.protocol import Stepper
from rowmill.engine.settings import EngineSettings
from rowmill.executors import mock
from rowmill.executors.placement import Placement, replicas
from rowmill.executors.pool import Pool
from rowmill.executors.process import ProcessLink
from rowmill.executors.protocol import RowCodec, WorkerSpec
from rowmill.jobs.options import Options


@contextmanager
def open_crew(options: Options, codec: RowCodec, labels: Sequence[str]) -> Iterator[Pool]:
    """The workers import their libraries at once, and load nothing until the pool is polled."""
    settings = options.engine_settings()
    devices = options.devices or (["cpu"] if options.mock else None)
    with ExitStack() as stack:
        if options.ray is None:
            placement = Placement(replicas(settings, devices), ProcessLink)
        else:
            from rowmill.executors.ray import open_cluster

            cluster = open_cluster(options.ray, options.workers, settings, devices)
            placement = stack.enter_context(cluster)
        load: Callable[[EngineSettings], Stepper] | None
        load = None if options.ray is None else load_if_it_fits
        if options.mock:
            load = partial(mock.MockEngine, labels=labels)
        pool = Pool(
            [WorkerSpec(replica, load, codec) for replica in placement.replicas],
            launch=placement.launch,
            timeout=options.timeout,
            load_in_turn=options.ray is None,
        )
        yield stack.enter_context(pool)


def load_if_it_fits(settings: EngineSettings) -> Stepper:
    """For a worker on another machine, whose memory the coordinator cannot see."""
    from rowmill.executors.loader import load_engine
    from rowmill.planning.fit import check_fits

    check_fits(settings, [settings.device])
    return load_engine(settings)


def check_crew_fits(pool: Pool, options: Options) -> None:
    if not options.mock and options.ray is None:
        from rowmill.planning.fit import check_fits

        check_fits(options.engine_settings(), [worker.device for worker in pool.workers])
