"""How to load one replica of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rowmill.checks import check_integer
from rowmill.errors import RefusedError

DEFAULT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
BACKENDS = ("cpu", "torch", "reference", "transformers")
PRECISIONS = ("int8", "w8a16", "int4", "float32", "bfloat16", "float16")
STORED = "stored"  # a GGUF file's own blocks. The loader chooses it, and no option names it.
CPU_ONLY = ("w8a16", "int4", STORED)  # the precisions that only the cpu backend has
# Bytes a weight, widest first. The last two are typical: they depend on the model.
WIDTHS = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "int8": 1,
    "w8a16": 1,
    STORED: 0.7,
    "int4": 0.65,
}

# A job frees the pages that no waiting row shares. The library keeps a few for the next call.
# A server keeps all that fit, and takes short steps so that its streams stay smooth.
Use = Literal["job", "library", "server"]


@dataclass(frozen=True)
class EngineSettings:
    """None leaves a choice to the loader."""

    model: str = DEFAULT_MODEL  # a Hub id or a folder
    device: str = "cpu"  # or cuda:N
    backend: str | None = None
    precision: str | None = None
    threads: int | None = None
    cache_memory: int | None = None  # bytes
    batch_size: int | None = None  # most sequences in flight
    adapter: str | None = None  # merged into the weights
    adapters: Mapping[str, str] = field(default_factory=dict)  # name to path; never merged
    use: Use = "job"
    keep_tokens: int = 0  # this many of the latest tokens stay cached, whatever the use
    neighbours: int = 0  # on Ray: the other workers that are about to load on its node

    def __post_init__(self) -> None:
        for name, known, chosen in (("backend", BACKENDS, None), ("precision", PRECISIONS, STORED)):
            if (value := getattr(self, name)) not in (None, chosen, *known):
                raise RefusedError(f"There is no {name} {value!r}. Use one of: {', '.join(known)}.")
        if self.threads is not None:
            check_integer("threads", self.threads, 1, 1024)
        for name in ("cache_memory", "batch_size"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1)
