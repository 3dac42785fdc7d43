"""Which GPUs this machine has, found without importing PyTorch unless a GPU is in question."""

import importlib.util
import logging
import os
import re
import shutil
from collections.abc import Sequence

from rowmill.errors import RefusedError
from rowmill.extras import install_command

log = logging.getLogger(__name__)

_BUILDS = "https://pytorch.org/get-started/locally"
_CUDA_BUILD = (
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu130"
)
_REINSTALL = f"Run: {_CUDA_BUILD} (for an older driver, see {_BUILDS})."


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
        line = f"Run: {install_command('torch')}"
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
