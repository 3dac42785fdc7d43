"""Jobs on Ray. Whatever could start Ray runs in support/ray_scenes.py, with no network."""

import json
from dataclasses import replace
from importlib.util import find_spec

import pytest
from support import ray_scenes
from support.isolation import run_isolated
from support.split import HOST, dead_port

import rowmill
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.ray import _check_reachable
from rowmill.planning.launch import load_if_it_fits

pytestmark = pytest.mark.timeout(660)

ROWS = 400


@pytest.fixture(scope="module")
def scenes(tiny_model, tmp_path_factory):
    """The folder of the outputs, and what the jobs said."""
    if find_spec("ray") is None:
        pytest.skip("ray is not installed")
    folder = tmp_path_factory.mktemp("ray")
    rows = [{"id": index, "text": f"Kettle {index} works well"} for index in range(ROWS)]
    rows[7]["text"] = "too long " * 2000
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {"model": str(tiny_model), "prompt": "Review: {text}", "max_new_tokens": 12}
    job |= {"temperature": 1.0, "seed": 5, "threads": 1, "cache_memory": "4MB"}
    (folder / "job.json").write_text(json.dumps(job))
    rowmill.run(folder / "in.jsonl", folder / "local.jsonl", devices=["cpu"], **job)
    done = run_isolated(ray_scenes.__file__, folder, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder, done.stderr


def test_two_nodes_give_the_file_of_a_local_run(scenes):
    folder, _ = scenes
    assert (folder / "whole.jsonl").read_bytes() == (folder / "local.jsonl").read_bytes()
    report = json.loads((folder / "report.json").read_text())
    assert (report["rows"], report["failed_rows"], len(report["workers"])) == (ROWS, 1, 2)


def test_a_node_killed_in_the_middle_changes_nothing_in_the_file(scenes):
    folder, said = scenes
    assert "was lost: Ray reports" in said
    assert (folder / "killed.jsonl").read_bytes() == (folder / "local.jsonl").read_bytes()


def test_a_worker_is_told_of_the_others_on_its_node(scenes):
    assert json.loads((scenes[0] / "neighbours.json").read_text()) == [0, 1, 1]


def test_a_worker_leaves_memory_for_the_others_on_its_node(tiny_model, monkeypatch):
    for module in ("fit.available_bytes", "capacity.free_bytes"):
        monkeypatch.setattr(f"rowmill.planning.{module}", lambda *_: 500 * 10**6)
    settings = EngineSettings(str(tiny_model), threads=1)
    load_if_it_fits(settings).close()
    with pytest.raises(RefusedError, match=r"(?s)for 20 workers.*fewer --workers"):
        load_if_it_fits(replace(settings, neighbours=19))


def test_ray_data_gives_the_rows_of_a_local_run(scenes):
    folder, _ = scenes
    rows = sorted(json.loads((folder / "data.json").read_text()), key=lambda row: row["id"])
    assert rows == [json.loads(line) for line in (folder / "local.jsonl").read_text().splitlines()]


def test_an_address_where_nothing_answers_is_refused_at_once():
    with dead_port() as port, pytest.raises(RefusedError, match="No Ray cluster answers"):
        _check_reachable(f"{HOST}:{port}")
    with pytest.raises(RefusedError, match="HOST:PORT"):
        _check_reachable("head")
