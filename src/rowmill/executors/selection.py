"""Which backend, precision and threads a model gets, where the user has left them open."""

import importlib.util
from dataclasses import dataclass, replace

from rowmill.backends.cpu import kernels
from rowmill.engine.settings import CPU_ONLY, STORED, EngineSettings
from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.executors.cores import usable_cores
from rowmill.executors.gguf_precision import gguf_folder, has_narrow_blocks
from rowmill.extras import install_command, require
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config
from rowmill.models.gguf.index import is_gguf, read_index
from rowmill.models.hub import locate

# The first is the backend's default. PyTorch takes every precision but those of CPU_ONLY.
_PRECISIONS = {"cpu": ("int8", *CPU_ONLY, "float32"), "reference": ("float32",)}


@dataclass(frozen=True)
class Selection:
    backend: str
    remark: str | None = None  # why it is not the fast one


def resolve(settings: EngineSettings) -> EngineSettings:
    """Fill in the backend, precision and threads. Needs only the model's config."""
    backend = select_backend(settings).backend
    if backend in _PRECISIONS and settings.device != "cpu":
        raise RefusedError(f"The {backend} backend cannot run on {settings.device}. Use torch.")
    if backend == "cpu" and not kernels.available():
        raise RefusedError(f"The cpu backend cannot run. {kernels.why_missing()}")
    precision = settings.precision or _default_precision(backend, settings)
    if precision in CPU_ONLY and backend != "cpu":
        raise RefusedError(
            f"Only the cpu backend has {precision}, and this would run on the {backend} backend, "
            f"on {settings.device}. Leave --precision out, or use --backend cpu --devices cpu."
        )
    if precision not in _PRECISIONS.get(backend, (precision,)):
        known = " or ".join(name for name in _PRECISIONS[backend] if name != STORED)
        raise RefusedError(f"The {backend} backend runs in {known}, not in {precision}.")
    threads = settings.threads or (usable_cores() if settings.device == "cpu" else None)
    return replace(settings, backend=backend, precision=precision, threads=threads)


def select_backend(settings: EngineSettings) -> Selection:
    if settings.backend is not None:
        return Selection(settings.backend)
    folder = locate(settings.model, weights=False)
    config, selected = read_config(folder), _select_native(settings)
    if is_gguf(folder):  # only our own engine reads it
        return selected
    try:
        build_network(config)
    except UnsupportedModelError as error:
        if not _installed("transformers"):
            raise UnsupportedModelError(
                f"{error} For that backend, run: {install_command('torch')}"
            ) from error
        reason = str(error).partition(". Use ")[0]
        return Selection("transformers", f"{reason}. Running on the slower transformers backend.")
    return selected


def _select_native(settings: EngineSettings) -> Selection:
    if settings.device != "cpu" or settings.precision in ("bfloat16", "float16"):
        return Selection("torch")
    if kernels.available():
        return Selection("cpu")
    backend = "torch" if _installed("torch") else "reference"
    return Selection(backend, f"Running on the slow {backend} backend. {kernels.why_missing()}")


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _default_precision(backend: str, settings: EngineSettings) -> str:
    device = settings.device
    if backend == "cpu" and (folder := gguf_folder(settings.model)):
        return STORED if has_narrow_blocks(read_index(folder)) else "int8"
    if backend in _PRECISIONS:
        return _PRECISIONS[backend][0]
    if device == "cpu":
        return "float32"
    require("torch", extra="torch", purpose=f"The {backend} backend")
    from rowmill.backends.torch.devices import default_precision

    return default_precision(device)
