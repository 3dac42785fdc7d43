import pytest
from support.torch_backend import need_triton


@pytest.fixture(params=["plain", "triton"])
def triton(request):
    """Whether to use the Triton kernels: on the GPU, or else under Triton's interpreter."""
    if request.param == "triton":
        need_triton()
    return request.param == "triton"
