"""The check that every command runs before it downloads or loads weights."""

import math
from collections.abc import Sequence

from rowmill.backends.memory import available_bytes
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.devices import choose_devices
from rowmill.models.config import read_config
from rowmill.models.files import weight_files
from rowmill.models.gguf.index import is_gguf, read_index
from rowmill.models.hub import on_disk

# No backend holds more than 16-bit weights widened to 32 bits, with a tied head stored twice.
_MOST_GROWTH = 4
_MOST_BESIDE_WEIGHTS = 2 * 10**9  # a process, PyTorch and a step's scratch


def check_fits(
    settings: EngineSettings, devices: Sequence[str] | None, *, context: int | None = None
) -> None:
    """Refuse what cannot fit, with the figures and the nearest setting that does.

    `devices` has a name for each replica. `context` is the tokens that the cache must hold at once.
    """
    chosen = choose_devices(devices)
    if context is None and _plainly_fits(settings, chosen):
        return
    from rowmill.planning.remedies import refuse_unless_fits

    refuse_unless_fits(settings, chosen, context or 0)


def _plainly_fits(settings: EngineSettings, devices: Sequence[str]) -> bool:
    """Settles the usual case from the sizes of files, since describing a network needs NumPy."""
    folder = on_disk(settings.model)
    if folder is None or set(devices) != {"cpu"} or settings.adapters:
        return False
    try:
        if "quantization_config" in read_config(folder):  # 4-bit weights grow further
            return False
        if is_gguf(folder):  # as if it were in 16 bits
            stored = 2 * sum(math.prod(t.shape) for t in read_index(folder).tensors.values())
        else:
            stored = sum(path.stat().st_size for path in weight_files(folder))
    except (RefusedError, OSError):
        return False
    most = _MOST_GROWTH * stored + _MOST_BESIDE_WEIGHTS + (settings.cache_memory or 0)
    return len(devices) * most <= available_bytes()
