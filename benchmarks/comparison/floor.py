"""The least time that a job could take on this machine, by the cost model of `rowmill plan`."""

from collections.abc import Mapping

from peers.job import Job

from rowmill.backends.cpu.limits import Rates
from rowmill.backends.protocol import Network
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.planning.cost import CostModel
from rowmill.planning.hardware import at_peak
from rowmill.planning.sizing import Replica
from rowmill.planning.workload import Workload, spans_of, waves


def least_seconds(
    network: Network, job: Job, limits: Mapping[str, float], precision: str = "int8"
) -> float:
    """With all arithmetic at the instruction's peak. A subset's time is scaled to the whole."""
    settings = EngineSettings(backend="cpu", precision=precision, threads=job.threads)
    replica = Replica(network, settings)
    sampling = Sampling(job.new_tokens, temperature=job.temperature, n=job.n)
    labels = tuple((token,) for token in job.label_ids)
    requests = [Request(row, tuple(job.prompts[row]), sampling, labels) for row in job.rows()]
    taken = waves(Workload(spans_of(requests)), network.shape, replica.budget)
    cost = CostModel(replica, at_peak(Rates(**limits)), floor=True).of(taken)
    return cost.whole.seconds * len(job.prompts) / len(requests)
