import pytest

from rowmill.backends.cpu import kernels

SETS = kernels.extension().instruction_sets()  # without the extension, collection fails
PRECISIONS = ("int8", "w8a16", "float32")


def pytest_generate_tests(metafunc):
    """Where a processor has no 8-bit product, int8 is w8a16, and is not tested twice."""
    if {"isa", "precision"} <= set(metafunc.fixturenames):
        layout = kernels.extension().byte_layout
        pairs = [(i, p) for i in SETS for p in PRECISIONS if p != "int8" or layout(i)[0]]
        metafunc.parametrize(("isa", "precision"), pairs, indirect=True)
    elif "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", SETS, indirect=True)
    elif "precision" in metafunc.fixturenames:
        metafunc.parametrize("precision", PRECISIONS, indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    """Each instruction set that this processor has."""
    monkeypatch.setenv("ROWMILL_ISA", request.param)
    return request.param


@pytest.fixture
def precision(request):
    return request.param
