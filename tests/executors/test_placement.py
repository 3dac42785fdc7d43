from rowmill.engine.settings import EngineSettings
from rowmill.executors import placement


def test_cpu_workers_divide_the_cores(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 8)
    assert [each.threads for each in placement.replicas(EngineSettings(), ["cpu"] * 3)] == [3, 3, 2]
