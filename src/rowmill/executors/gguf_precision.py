"""What a GGUF file's weights become on each backend, and how the user is told."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path

from rowmill.backends.cpu.footprint import weights_bytes
from rowmill.backends.cpu.narrowing import BLOCK_PRECISIONS, is_narrow
from rowmill.backends.cpu.panels import LAYOUTS
from rowmill.backends.protocol import Network
from rowmill.engine.settings import STORED, WIDTHS, EngineSettings
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.gguf.index import GgufIndex, TensorEntry, is_gguf
from rowmill.models.hub import locate, on_disk
from rowmill.sizes import spell_bytes

log = logging.getLogger(__name__)

_FLOATS = ("F32", "F16", "BF16")


def gguf_folder(model: str) -> Path | None:
    """None for any other model, which is not looked for on the Hub."""
    folder = locate(model, weights=False) if ":" in model else on_disk(model)
    return folder if folder and is_gguf(folder) else None


def has_narrow_blocks(index: GgufIndex) -> bool:
    return any(is_narrow(entry.type) for entry in index.tensors.values())


def announce(
    index: GgufIndex, settings: EngineSettings, network: Network, checkpoint: Checkpoint
) -> None:
    """Log what the file becomes, and what had to be assumed of it. `settings` are resolved."""
    precision, tensors = settings.precision, list(index.tensors.values())
    assert precision is not None
    for note in index.notes:
        log.warning("%s: %s", index.label, note)
    subject = (
        f"{index.label} is {spell_bytes(sum(t.size for t in tensors))} in {index.quantisation}"
    )
    if settings.backend != "cpu":
        log.log(
            logging.WARNING if has_narrow_blocks(index) else logging.INFO,
            "%s. Only the cpu backend keeps a file's blocks: on %s it becomes about %s in %s.",
            subject,
            settings.backend,
            spell_bytes(_values(tensors) * WIDTHS[precision]),
            precision,
        )
        return
    keeps = precision in BLOCK_PRECISIONS and has_narrow_blocks(index)
    size = spell_bytes(weights_bytes(network, precision, checkpoint))
    log.info(
        "%s, and runs %s: %s.", subject, "in its own blocks" if keeps else f"in {precision}", size
    )
    foreign = [t for t in tensors if t.type not in (*LAYOUTS, *_FLOATS)]
    if foreign and precision in (STORED, "int8"):
        log.warning(
            "%s: rowmill has no kernel for %s, so %s of it becomes %s in int8, and decodes that "
            "much more slowly. A Q4_K_M or Q3_K_M file keeps its size.",
            index.label,
            ", ".join(sorted({t.type for t in foreign})),
            spell_bytes(sum(t.size for t in foreign)),
            spell_bytes(_values(foreign)),
        )
    if keeps and settings.adapter:
        log.warning(
            "%s: the matrices that the adapter changes cannot keep their blocks, and become %s. "
            "The model then takes %s.",
            index.label,
            "int8" if precision == STORED else precision,
            size,
        )


def _values(tensors: Iterable[TensorEntry]) -> int:
    return sum(math.prod(entry.shape) for entry in tensors)
