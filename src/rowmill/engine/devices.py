"""Which devices this machine has, found without importing PyTorch unless a GPU is in question."""

import importlib.util
import logging
import math
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from rowmill.errors import RefusedError

log = logging.getLogger(__name__)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
        try:
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            limits.append(math.ceil(int(quota) / int(period)))
        except (OSError, ValueError):  # no such controller, or a quota of "max"
            pass
    return max(1, min(limits))


def choose_devices(requested: Sequence[str] | None) -> tuple[str, ...]:
    """Check the devices that were asked for. By default every usable GPU, else the CPU."""
    if isinstance(requested, str):
        raise RefusedError(f"devices must be a list, as in [{requested!r}].")
    if not requested:
        if shutil.which("nvidia-smi") is None:
            return ("cpu",)
        count, problem = _gpus()
        if problem:
            log.warning("This machine has an NVIDIA driver, but %s Running on the CPU.", problem)
        return tuple(f"cuda:{index}" for index in range(count)) or ("cpu",)

    devices = tuple("cuda:0" if device == "cuda" else device for device in requested)
    for device in devices:
        if not isinstance(device, str) or not re.fullmatch("cpu|cuda:(0|[1-9][0-9]{0,3})", device):
            raise RefusedError(f"There is no device {device!r}. Write cpu, or cuda:0, cuda:1...")
    if any(device != "cpu" for device in devices):
        count, problem = _gpus()
        known = ("cpu", *(f"cuda:{index}" for index in range(count)))
        for device in devices:
            if device not in known:
                why = f": {problem}" if problem else "."
                raise RefusedError(f"{device} cannot be used{why} Usable: {', '.join(known)}.")
    return devices


def _gpus() -> tuple[int, str | None]:
    """How many GPUs PyTorch can use, and if it cannot use any, why."""
    if importlib.util.find_spec("torch") is None:
        return 0, 'PyTorch is not installed. In the rowmill folder, run: pip install ".[torch]".'
    import torch

    if torch.version.cuda is None:
        return 0, (
            "this PyTorch is a CPU-only build. Install a CUDA build, as "
            "https://pytorch.org/get-started/locally shows."
        )
    count = torch.cuda.device_count()
    return count, None if count else "PyTorch finds no GPU. Check CUDA_VISIBLE_DEVICES."
