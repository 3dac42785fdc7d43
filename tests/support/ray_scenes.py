"""Jobs on a real Ray cluster of two nodes. It leaves their outputs in a folder, for the tests."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
from support.isolation import enter

import rowmill
from rowmill.declarations import flag
from rowmill.executors.pool import Pool
from rowmill.executors.protocol import Progress, Ready
from rowmill.executors.ray_neighbours import Neighbours

STORE_BYTES = 100 * 2**20


def ray_data(folder, job):
    import ray

    from rowmill.ray import Predictor

    rows = [json.loads(line) for line in (folder / "in.jsonl").read_text().splitlines()]
    answered = ray.data.from_items(rows, override_num_blocks=4).map_batches(
        Predictor,
        fn_constructor_kwargs=job | {"index_field": "id"},
        batch_size=50,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    (folder / "data.json").write_text(json.dumps(answered.take_all()))


def with_a_node_killed(folder, job, address, node):
    """The node dies, with its actor, once both workers have answered and still hold rows."""
    import ray

    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    real_poll, pids, answering = Pool.poll, [], set()
    alive = True

    def poll(pool, *args):
        nonlocal alive
        notice = real_poll(pool, *args)
        if notice and isinstance(notice.message, Ready):
            pids.append(notice.message.pid)
        if notice and isinstance(notice.message, Progress) and notice.message.events.answers:
            answering.add(notice.worker)
        if alive and len(answering) == 2:
            alive, doomed = False, [raylet, *raylet.children(recursive=True)]
            assert sum(process.pid in pids for process in doomed) == 1
            for process in doomed:
                process.kill()
        return notice

    real_start = Pool._start_loading

    def start_together(pool):
        """Or the first worker could finish the job before Ray has placed the second."""
        for worker in pool.workers if alive else ():
            ray.get(worker.link._actor.__ray_ready__.remote())
        patcher.stop()
        real_start(pool)

    patcher = patch.object(Pool, "_start_loading", start_together)
    patcher.start()
    with patch.object(Pool, "poll", poll):
        settings = job | {"ray": address, "workers": 2, "batch_size": 4}
        rowmill.run(folder / "in.jsonl", folder / "killed.jsonl", **settings)


def with_two_on_a_node(folder, job, address):
    """Notes how many others each worker is told of."""
    real, counts = Neighbours.beside, []

    def beside(neighbours, worker, patience):
        counts.append(count := real(neighbours, worker, 120))
        return count

    with patch.object(Neighbours, "beside", beside):
        rowmill.run(folder / "in.jsonl", folder / "3.jsonl", **job, ray=address, workers=3, limit=9)
    (folder / "neighbours.json").write_text(json.dumps(sorted(counts)))


def main(folder):
    enter()
    import ray
    from ray.cluster_utils import Cluster

    job = json.loads((folder / "job.json").read_text())
    cluster = Cluster()
    usual = {"num_cpus": 1, "object_store_memory": STORE_BYTES, "include_dashboard": False}
    cluster.add_node(**usual)
    second = cluster.add_node(**usual)

    flags = [word for name, value in job.items() for word in (flag(name), str(value))]
    flags += ["--report", "report.json", "--ray", cluster.address]
    command = [sys.executable, "-m", "rowmill", "run", "in.jsonl", *flags]
    with (folder / "whole.jsonl").open("wb") as output:
        subprocess.run(command, cwd=folder, stdout=output)

    ray.init(cluster.address, log_to_driver=False)
    ray_data(folder, job)
    with_a_node_killed(folder, job, cluster.address, second)
    cluster.add_node(**usual | {"num_cpus": 2})
    with_two_on_a_node(folder, job, cluster.address)
    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
