import importlib.util

import pytest
import torch
from support.torch_backend import need_triton

from rowmill.backends.torch.devices import activation_type, default_precision
from rowmill.backends.torch.fused import why_no_triton
from rowmill.errors import RefusedError


def pretend(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")


@pytest.mark.parametrize(("capability", "name"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_the_default_precision_follows_the_compute_capability(monkeypatch, capability, name):
    pretend(monkeypatch, capability)
    assert default_precision("cuda:0") == name
    assert activation_type("cuda:0", "int8") == getattr(torch, name)
    assert default_precision("cpu") == "float32"


def test_an_old_gpu_gets_neither_bfloat16_nor_triton(monkeypatch):
    pretend(monkeypatch, (7, 5))
    with pytest.raises(RefusedError, match=r"Tesla T4\) has no bfloat16. Use --precision float16"):
        activation_type("cuda:0", "bfloat16")
    assert "cuda:0 has 7.5" in why_no_triton(torch.device("cuda:0"))


def test_a_missing_triton_is_named(monkeypatch):
    pretend(monkeypatch, (9, 0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "Triton is not installed" in why_no_triton(torch.device("cuda:0"))


def test_a_triton_that_cannot_build_its_launcher_is_named(monkeypatch):
    need_triton()

    def no_compiler(*args):
        raise RuntimeError("Failed to find C compiler")

    pretend(monkeypatch, (9, 0))
    monkeypatch.setattr("rowmill.backends.torch.fused.rowwise.activate", no_compiler)
    assert "Failed to find C compiler" in why_no_triton(torch.device("cpu"))
