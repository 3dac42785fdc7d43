import sys

import pytest

from rowmill.backends import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")


def v2(folder, limit):
    """300 bytes are in use, of which 50 are files' pages that the kernel could drop."""
    stat = "anon 250\nactive_file 20\ninactive_file 30"
    return folder, {"memory.max": limit, "memory.current": 300, "memory.stat": stat}


def v1(folder, limit):
    stat = "active_file 1\ntotal_active_file 20\ntotal_inactive_file 30"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 300, "memory.stat": stat}
    return f"memory/{folder}", files


@pytest.mark.parametrize(
    ("membership", "groups", "left"),
    [
        (b"0::/", [v2("", 1000)], 750),
        (b"0::/a/b", [v2("a", 1000), v2("a/b", "max"), v2("c", 400)], 750),
        (b"0::/a", [v2("", 1000), v2("a", 200)], 0),
        (b"0::/caf\xe9", [v2("caf\udce9", 1000)], 750),
        (b"4:memory:/docker/1f", [v1("", 1000)], 750),
        (b"5:cpu:/c\n4:memory:/slurm/job\n0::/", [v1("", 2**63), v1("slurm/job", 1000)], 750),
    ],
    ids=["container", "ancestor", "over", "not UTF-8", "v1 container", "v1 job"],
)
def test_the_tightest_cgroup_limit_bounds_the_memory(
    tmp_path, monkeypatch, membership, groups, left
):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_bytes(membership + b"\n")
    for name, files in groups:
        folder = tmp_path / "sys/fs/cgroup" / name
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / file).write_text(f"{text}\n")
    monkeypatch.setattr("rowmill.cgroups._ROOT", tmp_path)
    assert memory.available_bytes() == left


def test_the_cache_leaves_room_for_mapped_weights(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    assert [memory.default_cache_bytes(mapped) for mapped in (0, 600, 2000)] == [500, 200, 0]
