"""The Triton kernels. This file alone may be imported where there is no Triton."""

import importlib.util

import torch

from rowmill.backends.torch.devices import AMPERE


def why_no_triton(place: torch.device) -> str | None:
    if (capability := torch.cuda.get_device_capability(place)) < AMPERE:
        return (
            f"Triton needs compute capability 8.0, and {place} has {capability[0]}.{capability[1]}."
        )
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. PyTorch brings it on Linux, but not on Windows."
    try:
        from rowmill.backends.torch.fused.rowwise import activate

        activate(torch.zeros(1, 32, device=place), "swiglu")
    except Exception as error:  # whatever its compilers raise: it builds a launcher in C, too
        first_line = str(error).strip().partition("\n")[0]
        return f"Triton cannot run a kernel here ({type(error).__name__}: {first_line})."
    return None
