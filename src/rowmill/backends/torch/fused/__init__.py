"""The Triton kernels. This file alone may be imported where there is no Triton."""

import importlib.util

import torch

from rowmill.backends.protocol import Shape
from rowmill.backends.torch.devices import AMPERE

# Beyond these, a tile of attention outgrows the 99 KiB of shared memory that every GPU has.
MAX_HEAD_SIZE = 256
MAX_HEADS_PER_KEY = 64


def why_no_triton(place: torch.device, shape: Shape) -> str | None:
    if (capability := torch.cuda.get_device_capability(place)) < AMPERE:
        return (
            f"Triton needs compute capability 8.0, and {place} has {capability[0]}.{capability[1]}."
        )
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. PyTorch brings it on Linux, but not on Windows."
    if shape.head_size > MAX_HEAD_SIZE or shape.heads > MAX_HEADS_PER_KEY * shape.kv_heads:
        return (
            f"the Triton kernels take heads of at most {MAX_HEAD_SIZE} values, and at most "
            f"{MAX_HEADS_PER_KEY} heads for each key."
        )
    try:
        from rowmill.backends.torch.fused.rowwise import activate

        activate(torch.zeros(1, 32, device=place), "swiglu")
    except Exception as error:  # whatever its compilers raise: it builds a launcher in C, too
        first_line = str(error).strip().partition("\n")[0]
        return f"Triton cannot run a kernel here ({type(error).__name__}: {first_line})."
    return None
