"""The cache of packed weights."""

import logging
import os
import time

import pytest
from filelock import FileLock, Timeout
from support.kernels import Bench, step_of

from rowmill.backends.cpu import eviction, footprint
from rowmill.backends.cpu.backend import CpuBackend
from rowmill.backends.cpu.packed import packed_path
from rowmill.backends.step import Draw
from rowmill.models.synthetic import RandomWeights

NETWORK = Bench(40)


class Counting(RandomWeights):
    reads = 0

    def rows(self, weight, start, stop):
        self.reads += 1
        return super().rows(weight, start, stop)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWMILL_CACHE_DIR", str(tmp_path))
    return tmp_path


def answer(source, precision="int8"):
    backend = CpuBackend(precision, 1)
    backend.load(NETWORK, source)
    try:
        return backend.run(step_of([1], [Draw(alternatives=5)]))()
    finally:
        backend.close()


def test_a_second_start_reads_no_weight_of_the_checkpoint(precision):
    first, second = Counting(NETWORK), Counting(NETWORK)
    assert answer(first, precision) == answer(second, precision)
    assert (first.reads > 0, second.reads) == (True, 0)
    size = packed_path(NETWORK, first, precision).stat().st_size
    assert size == footprint.weights_bytes(NETWORK, precision) + 16


def test_each_checkpoint_and_precision_has_its_own_file(folder):
    found = [
        answer(RandomWeights(NETWORK, seed), p) for seed in (0, 1) for p in ("int8", "float32")
    ]
    assert len({choice for (choice,) in found}) == len(list(folder.glob("weights/*.bin"))) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    ],
    ids=["empty", "short", "long", "one bit"],
)
def test_a_damaged_file_is_packed_again(damage, caplog):
    source = RandomWeights(NETWORK)
    expected, path = answer(source), packed_path(NETWORK, source, "int8")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with caplog.at_level(logging.WARNING):
        assert answer(source) == expected
    assert "damaged" in caplog.text
    assert path.read_bytes() == whole


def test_an_interrupted_packing_leaves_no_file(folder):
    class Interrupted(RandomWeights):
        def gain(self, norm):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        answer(Interrupted(NETWORK))
    assert {path.suffix for path in (folder / "weights").iterdir()} <= {".lock"}


def test_without_a_usable_folder_it_packs_in_memory_and_says_so(folder, monkeypatch, caplog):
    expected = answer(RandomWeights(NETWORK))
    (folder / "file").touch()
    monkeypatch.setenv("ROWMILL_CACHE_DIR", str(folder / "file"))
    assert answer(RandomWeights(NETWORK)) == expected
    assert "ROWMILL_CACHE_DIR" in caplog.text


def aged(folder, name, days, size=1):
    path = folder / "weights" / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (time.time() - days * 86400,) * 2)
    return path


def test_packing_removes_the_files_that_no_one_has_used_for_30_days(folder):
    used = RandomWeights(NETWORK, 1)
    answer(used)
    os.utime(packed_path(NETWORK, used, "int8"), (0, 0))
    answer(used)
    idle = [aged(folder, name, 31) for name in ("a-v3.bin", "a-v3.lock", "b.partial")]
    others = [aged(folder, "c.bin", 29), aged(folder, "notes.txt", 99)]
    answer(RandomWeights(NETWORK))
    assert not any(path.exists() for path in idle)
    assert all(path.exists() for path in (*others, packed_path(NETWORK, used, "int8")))


@pytest.mark.parametrize(("limit", "left"), [(2_500_000, "cd"), (1, "d")])
def test_past_the_limit_the_least_lately_used_go_unless_just_used(folder, monkeypatch, limit, left):
    monkeypatch.setattr(eviction, "MAX_BYTES", limit)
    files = [
        aged(folder, f"{n}.bin", d, 10**6) for n, d in {"b": 2, "a": 3, "c": 1, "d": 0}.items()
    ]
    answer(RandomWeights(NETWORK))
    assert "".join(path.stem for path in files if path.exists()) == left


def test_clearing_away_its_own_interrupted_file_keeps_other_packers_out(folder):
    class Watching(RandomWeights):
        def gain(self, norm):
            with pytest.raises(Timeout):
                FileLock(path.with_suffix(".lock")).acquire(blocking=False)
            return super().gain(norm)

    path = packed_path(NETWORK, Watching(NETWORK), "int8")
    aged(folder, path.with_suffix(".partial").name, 31)
    answer(Watching(NETWORK))
    assert path.exists()
