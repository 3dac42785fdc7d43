"""Workers that the coordinator cannot size up check their own machine."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import rowmill
from rowmill.executors.process import ProcessLink


def test_a_worker_on_a_cluster_checks_its_own_memory(tiny_model, monkeypatch, caplog):
    def open_cluster(address, workers, settings, devices):  # local processes stand in for Ray's
        return nullcontext((settings,))

    stand_in = SimpleNamespace(
        open_cluster=open_cluster, RayLink=lambda _, *link: ProcessLink(*link)
    )
    monkeypatch.setitem(sys.modules, "rowmill.executors.ray", stand_in)
    assert rowmill.run(sample=2, model=tiny_model, ray="auto", cache_memory=10**15).rows == 2
    assert "--cache-memory" in caplog.text
