"""From settings to a loaded engine: picks the backend, and says which path runs."""

import importlib.util
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from rowmill.backends.cpu import kernels
from rowmill.backends.protocol import Backend, Network
from rowmill.engine.engine import Engine
from rowmill.engine.protocol import Stepper
from rowmill.engine.settings import CPU_ONLY, STORED, EngineSettings
from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.executors.cores import usable_cores
from rowmill.executors.gguf_precision import announce, gguf_folder, has_narrow_blocks
from rowmill.extras import install_command, require
from rowmill.models.adapter import adapter_key, load_adapter
from rowmill.models.architectures import build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import end_tokens, read_config
from rowmill.models.digest import text_digest
from rowmill.models.gguf.index import is_gguf, read_index
from rowmill.models.hub import locate, plain_name
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# The first is the backend's default. PyTorch takes every precision but those of CPU_ONLY.
_PRECISIONS = {"cpu": ("int8", *CPU_ONLY, "float32"), "reference": ("float32",)}


@dataclass(frozen=True)
class _Selection:
    backend: str
    remark: str | None = None  # why it is not the fast one


def resolve(settings: EngineSettings) -> EngineSettings:
    """Fill in the backend, precision and threads. Needs only the model's config."""
    backend = _select(settings).backend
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


def prepare(settings: EngineSettings) -> None:
    """Download and pack, so that several workers need not each do it."""
    settings = resolve(settings)
    folder = locate(settings.model)
    for adapter in settings.adapters.values():
        adapter_key(adapter)
    if settings.backend == "cpu":
        from rowmill.backends.cpu.packed import open_packed

        assert settings.precision is not None
        network = build_network(read_config(folder))
        open_packed(network, _checkpoint(settings, folder, network), settings.precision)


def load_engine(settings: EngineSettings) -> Stepper:
    selected = _select(settings)
    if selected.remark:
        log.warning("%s", selected.remark)
    settings = replace(settings, backend=selected.backend)
    if selected.backend != "transformers":
        return load_native(settings)
    if is_gguf(locate(settings.model, weights=False)):
        raise RefusedError(
            f"{plain_name(settings.model)} is in GGUF format, which the transformers backend does "
            "not read here. Use --backend cpu or torch, or the model's original safetensors."
        )
    from rowmill.executors.transformers import load

    return load(resolve(settings))


def load_native(settings: EngineSettings, *, movable: bool = False) -> Engine:
    """Our own engine, whose pages can be shared, and if `movable`, sent to another engine."""
    selected = _select(settings)
    settings = resolve(replace(settings, backend=selected.backend))
    folder = locate(settings.model, weights=False)
    if selected.backend == "transformers":
        raise RefusedError(
            f"{settings.model} would run on the transformers backend, which cannot do this. "
            "Use a model that rowmill's own engine runs, on another backend."
        )
    if selected.remark:
        log.warning("%s", selected.remark)
    config = read_config(folder)
    network = build_network(config)
    adapters = [load_adapter(path, network) for path in settings.adapters.values()]
    folder = locate(settings.model)
    checkpoint = _checkpoint(settings, folder, network)
    for adapter in adapters:
        checkpoint.check_adapter(adapter)
    tokenizer = Tokenizer(folder)
    backend = _backend(settings)
    if is_gguf(folder):
        announce(read_index(folder), settings, network, checkpoint)
    backend.load(network, checkpoint, [{}, *(adapter.terms for adapter in adapters)])
    named = [f"{name}={a.key}" for name, a in zip(settings.adapters, adapters, strict=True)]
    ends = [*end_tokens(folder), *([] if tokenizer.end_token is None else [tokenizer.end_token])]
    return Engine(
        backend,
        network.shape,
        end_tokens=ends,
        settings=settings,
        tokenizer=tokenizer,
        adapters=list(settings.adapters),
        movable=movable,
        fingerprint=text_digest(
            checkpoint.key,
            repr(sorted(config.items())),
            str(settings.backend),
            backend.precision,
            *sorted(named),
        ),
    )


def _select(settings: EngineSettings) -> _Selection:
    if settings.backend is not None:
        return _Selection(settings.backend)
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
        return _Selection("transformers", f"{reason}. Running on the slower transformers backend.")
    return selected


def _select_native(settings: EngineSettings) -> _Selection:
    if settings.device != "cpu" or settings.precision in ("bfloat16", "float16"):
        return _Selection("torch")
    if kernels.available():
        return _Selection("cpu")
    backend = "torch" if _installed("torch") else "reference"
    return _Selection(backend, f"Running on the slow {backend} backend. {kernels.why_missing()}")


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


def _checkpoint(settings: EngineSettings, folder: Path, network: Network) -> Checkpoint:
    merge = load_adapter(settings.adapter, network) if settings.adapter else None
    return Checkpoint(folder, network, merge)


def _backend(settings: EngineSettings) -> Backend:
    assert settings.precision is not None
    if settings.backend == "cpu":
        from rowmill.backends.cpu.backend import CpuBackend

        return CpuBackend(settings.precision, settings.threads or 1)
    if settings.backend == "torch":
        require("torch", extra="torch", purpose="The torch backend")
        from rowmill.backends.torch.backend import TorchBackend

        return TorchBackend(settings.device, settings.precision, settings.threads)
    from rowmill.backends.reference import ReferenceBackend

    return ReferenceBackend()
