import sys
from types import SimpleNamespace

import pytest

from rowmill.executors import cores as module
from rowmill.executors.cores import usable_cores

V1 = "cpu,cpuacct"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "50000 100000"}, 1),
        ("0::/a", {"b/cpu.max": "100000 100000"}, 64),
        (f"3:cpuset:/\n2:{V1}:/docker/x", {f"{V1}/cpu.cfs_quota_us": "400000"}, 4),
        (f"2:{V1}:/a", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/a/cpu.cfs_quota_us": "500000"}, 5),
    ],
)
def test_the_tightest_cgroup_quota_bounds_the_cores(
    tmp_path, monkeypatch, membership, files, cores
):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{membership}\n")
    for name, text in files.items():
        path = tmp_path / "sys/fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        path.with_name("cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setattr("rowmill.cgroups._ROOT", tmp_path)
    monkeypatch.setattr(module, "_ROOT", tmp_path)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("capacities", "cores"),
    [([400] * 4 + [1024] * 4, 4), ([300, 870, 870, 1024], 3), ([512] * 2, 2)],
)
def test_the_little_cores_of_an_arm_board_are_left_out(tmp_path, monkeypatch, capacities, cores):
    for cpu, capacity in enumerate(capacities):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}").mkdir(parents=True)
        (folder / "cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(module, "_ROOT", tmp_path)
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: len(capacities))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(len(capacities)), raising=False)
    assert usable_cores() == cores


@pytest.mark.parametrize(("second", "cores"), [("Efficiency", 4), ("Performance", 10)])
def test_the_efficiency_cores_of_a_mac_are_left_out(monkeypatch, second, cores):
    listed = (
        "hw.perflevel0.physicalcpu: 4\nhw.perflevel0.name: Performance\n"
        "hw.perflevel1.physicalcpu: 6\nhw.perflevel1.physicalcpu_max: 6\n"
        f"hw.perflevel1.name: {second}\nhw.physicalcpu: 10\n"
    )
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(stdout=listed))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 10)
    assert usable_cores() == cores
