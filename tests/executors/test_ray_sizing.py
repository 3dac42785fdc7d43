import pytest

from rowmill.engine.settings import EngineSettings
from rowmill.executors.ray_sizing import RayNode, divide


@pytest.mark.parametrize(
    ("cpus", "workers", "threads", "expected"),
    [
        ([16, 16], None, None, [16] * 2),
        ([2, 32, 32], None, None, [32] * 2),
        ([0, 8, 16], None, None, [8] * 3),
        ([16, 16], 3, None, [8] * 3),
        ([16, 16], None, 5, [5] * 6),
        ([0], None, None, [1]),
    ],
)
def test_cpu_workers_get_groups_of_cores_that_fit_the_nodes(cpus, workers, threads, expected):
    nodes = [RayNode(count, 0) for count in cpus]
    replicas = divide(nodes, workers, EngineSettings(threads=threads), None)
    assert [replica.threads for replica in replicas] == expected


def test_each_gpu_gets_a_worker_unless_the_cpu_is_asked_for():
    def devices(kind=None, **settings):
        return [
            r.device for r in divide([RayNode(8, 2)] * 2, None, EngineSettings(**settings), kind)
        ]

    assert devices() == ["cuda:0"] * 4
    assert devices("cpu") == devices(backend="cpu") == devices(precision="int8") == ["cpu"] * 2
    assert devices(precision="w8a16") == ["cpu"] * 2


def test_more_workers_than_there_is_room_for_is_said(caplog):
    assert len(divide([RayNode(2, 0)], 3, EngineSettings(), None)) == 3
    assert "room for 2 of them" in caplog.text
