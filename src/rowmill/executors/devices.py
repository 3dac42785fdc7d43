"""Which devices this machine has, found without importing PyTorch unless a GPU is in question."""

import importlib.util
import logging
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from rowmill.errors import RefusedError

log = logging.getLogger(__name__)

_ROOT = Path("/")
_BUILDS = "https://pytorch.org/get-started/locally"
_CUDA_BUILD = (
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu130"
)
_REINSTALL = f"Run: {_CUDA_BUILD} (for an older driver, see {_BUILDS})."


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
        limits += _quotas()
    return max(1, min(limits))


def _quotas() -> Iterator[int]:
    """The CPU quota, in cores, of this process's cgroup and of each above it, in v1 and v2."""
    try:
        memberships = (_ROOT / "proc/self/cgroup").read_bytes().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, name = os.fsdecode(line).split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container sees its own group at the mount's top, whatever its name on the host.
        mount, group = _ROOT / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            try:
                words = " ".join((mount / folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
            except (OSError, ValueError):  # no such group or controller, or a quota of "max"
                continue
            if quota > 0:  # v1 writes -1 for none
                yield math.ceil(quota / period)


def choose_devices(requested: Sequence[str] | None) -> tuple[str, ...]:
    """Check the devices that were asked for. By default every usable GPU, else the CPU."""
    if isinstance(requested, str):
        raise RefusedError(f"devices must be a list, as in [{requested!r}].")
    if not requested:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if hidden or shutil.which("nvidia-smi") is None:
            return ("cpu",)
        gpus, problem = _gpus()
        if problem:
            where = ", ".join(gpus) or "the CPU"
            log.warning("This machine has an NVIDIA driver, but %s Running on %s.", problem, where)
        return gpus or ("cpu",)

    devices = tuple("cuda:0" if device == "cuda" else device for device in requested)
    for device in devices:
        if not isinstance(device, str) or not re.fullmatch("cpu|cuda:(0|[1-9][0-9]{0,3})", device):
            raise RefusedError(f"There is no device {device!r}. Write cpu, or cuda:0, cuda:1...")
    if any(device != "cpu" for device in devices):
        gpus, problem = _gpus()
        known = ("cpu", *gpus)
        for device in devices:
            if device not in known:
                why = problem or "this machine has no such GPU."
                raise RefusedError(f"{device} cannot be used: {why} Usable: {', '.join(known)}.")
    return devices


def _gpus() -> tuple[tuple[str, ...], str | None]:
    """The GPUs that PyTorch can use, and why it cannot use the others."""
    if importlib.util.find_spec("torch") is None:
        line = 'In the rowmill folder, run: pip install ".[torch]"'
        return (), f"PyTorch is not installed. {line} (on Windows, first run: {_CUDA_BUILD})."
    try:
        import torch
    except (ImportError, OSError) as error:  # a library that it needs is missing or damaged
        return (), f"PyTorch cannot be imported ({error}). {_REINSTALL}"
    if torch.version.cuda is None:
        return (), f"this PyTorch is a CPU-only build. {_REINSTALL}"
    build = f"this PyTorch, built for CUDA {torch.version.cuda},"
    if not torch.cuda.is_available():
        return (), f"{build} finds no GPU. Check CUDA_VISIBLE_DEVICES, or update the NVIDIA driver."
    built = [int(found[0]) for a in torch.cuda.get_arch_list() if (found := re.search(r"\d+", a))]
    usable, problem = [], None
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor >= min(built, default=0):
            usable.append(f"cuda:{index}")
        else:
            name = torch.cuda.get_device_name(index)
            problem = f"{build} is too new for cuda:{index} ({name}). Take a build from {_BUILDS}."
    return tuple(usable), problem
