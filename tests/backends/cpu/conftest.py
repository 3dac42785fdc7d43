import pytest

from rowmill.backends.cpu import kernels


@pytest.fixture(params=kernels.extension().instruction_sets())
def isa(request, monkeypatch):
    """Each instruction set that this processor has. Without the extension, collection fails."""
    monkeypatch.setenv("ROWMILL_ISA", request.param)
    return request.param


@pytest.fixture(params=["int8", "float32"])
def precision(request):
    return request.param
