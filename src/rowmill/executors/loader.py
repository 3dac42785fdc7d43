"""From settings to a loaded engine."""

import logging
from dataclasses import replace
from pathlib import Path

from rowmill.backends.protocol import Backend, Network
from rowmill.engine.engine import Engine
from rowmill.engine.protocol import Stepper
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.gguf_precision import announce
from rowmill.executors.selection import resolve, select_backend
from rowmill.extras import require
from rowmill.models.adapter import adapter_key, load_adapter
from rowmill.models.architectures import build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import end_tokens, read_config
from rowmill.models.digest import text_digest
from rowmill.models.gguf.index import is_gguf, read_index
from rowmill.models.hub import locate, plain_name
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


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
    selected = select_backend(settings)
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
    selected = select_backend(settings)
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
