"""Compares what the replicas need with what their devices have."""

from collections.abc import Sequence

from rowmill.backends.memory import available_bytes
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.models.architectures import build_network
from rowmill.models.config import UnsupportedModelError
from rowmill.planning.subject import find_config, parameters


def refuse_unless_fits(
    settings: EngineSettings, devices: Sequence[str], context: int | None
) -> None:
    try:
        network = build_network(find_config(settings.model))
    except UnsupportedModelError:
        return
    width = {"float32": 4, "bfloat16": 2, "float16": 2}.get(settings.precision or "int8", 1)
    needed, free = parameters(network) * width, available_bytes()
    if "cpu" in devices and needed > free:
        raise RefusedError(
            f"{settings.model} needs {needed / 1e9:.1f} GB for its weights, and this machine has "
            f"{free / 1e9:.1f} GB free. Use a smaller model."
        )
