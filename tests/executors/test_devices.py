import importlib.util
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rowmill.errors import RefusedError
from rowmill.executors.devices import choose_devices


@pytest.fixture
def machine(monkeypatch):
    """Pretends that there is a driver, these GPUs, and a PyTorch built for `cuda`."""

    def pretend(*capabilities, cuda="13.0", installed=True):
        gpus = SimpleNamespace(
            is_available=lambda: bool(capabilities),
            device_count=lambda: len(capabilities),
            get_arch_list=lambda: ["sm_75", "sm_90a", "compute_120"],
            get_device_capability=capabilities.__getitem__,
            get_device_name=lambda index: "Quadro P400",
        )
        torch = SimpleNamespace(cuda=gpus, version=SimpleNamespace(cuda=cuda))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(shutil, "which", lambda name: name)
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: torch if installed else None)
        monkeypatch.setitem(sys.modules, "torch", torch)

    return pretend


def test_the_default_is_every_gpu(machine, caplog):
    machine((9, 0), (7, 5))
    assert choose_devices(None) == ("cuda:0", "cuda:1")
    assert choose_devices(["cuda", "cpu"]) == ("cuda:0", "cpu")
    assert not caplog.text


def test_a_device_that_does_not_exist_is_refused_naming_those_that_do(machine):
    machine((9, 0), (9, 0))
    with pytest.raises(RefusedError, match=r"cuda:2 .*no such GPU. Usable: cpu, cuda:0, cuda:1\."):
        choose_devices(["cuda:0", "cuda:2"])


@pytest.mark.parametrize("name", ["gpu", "cuda:-1", "cuda:01", "mps", "", 0])
def test_a_misspelled_device_is_refused_with_the_spelling(name):
    with pytest.raises(RefusedError, match="Write cpu, or cuda:0"):
        choose_devices([name])


@pytest.mark.parametrize(
    ("state", "fix"),
    [
        ({"installed": False}, 'pip install "torch>='),
        ({"cuda": None}, "CPU-only build. Run: pip install --force-reinstall torch --index-url"),
        ({}, "update the NVIDIA driver"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_reported_with_the_fix(machine, caplog, state, fix):
    machine(**state)
    assert choose_devices(None) == ("cpu",)
    assert fix in caplog.text
    assert "Running on the CPU" in caplog.text
    with pytest.raises(RefusedError) as refusal:
        choose_devices(["cuda:0"])
    assert fix in str(refusal.value)


def test_a_broken_pytorch_is_reported_and_the_cpu_still_runs(machine, monkeypatch, caplog):
    machine((9, 0))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert choose_devices(None) == ("cpu",)
    assert "PyTorch cannot be imported" in caplog.text


def test_a_gpu_too_old_for_the_build_is_left_out_and_named(machine, caplog):
    machine((6, 1), (8, 6))
    assert choose_devices(None) == ("cuda:1",)
    assert "too new for cuda:0 (Quadro P400)" in caplog.text


def test_hiding_the_gpus_chooses_the_cpu_without_a_word(machine, monkeypatch, caplog):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_devices(None) == ("cpu",)
    assert not caplog.text


def test_without_a_driver_pytorch_is_never_imported():
    code = (
        "import os, sys; os.environ['PATH'] = '';"
        "from rowmill.executors.devices import choose_devices;"
        "print(choose_devices(None), choose_devices(['cpu']), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "('cpu',) ('cpu',) False"
