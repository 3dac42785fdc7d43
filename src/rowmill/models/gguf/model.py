"""A model's headers, joined if it is split."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from gguf.constants import LlamaFileType

from rowmill.errors import RefusedError
from rowmill.models.architectures.decoder import MAX_LAYERS
from rowmill.models.config import ConfigReader
from rowmill.models.gguf.header import Header, read_header
from rowmill.models.gguf.index import Origin, TensorEntry
from rowmill.models.tensors import damaged

Opener = Callable[[Path], AbstractContextManager[IO[bytes]]]

_MOST_FACTORS = 4096


class GgufModel:
    def __init__(self, origin: Origin, opener: Opener | None = None) -> None:
        self.origin, self.label = origin, origin.label
        self._paths, self._open = origin.paths, opener or _open_local
        self.tensors: dict[str, TensorEntry] = {}
        self.metadata: dict[str, Any] = {}
        self._join()
        self.architecture = str(self.metadata.get("general.architecture"))

    def section(self, prefix: str) -> ConfigReader:
        """The keys that start with a prefix, without it."""
        own = {k.removeprefix(prefix): v for k, v in self.metadata.items() if k.startswith(prefix)}
        return ConfigReader(own, self.label)

    def has(self, ending: str) -> bool:
        """Whether a layer of the language model has such a tensor."""
        return any(name.startswith("blk.") and name.endswith(ending) for name in self.tensors)

    def rows(self, ending: str) -> int:
        return self._matrix_shape(ending)[-2]

    def columns(self, ending: str) -> int:
        return self._matrix_shape(ending)[-1]

    def _matrix_shape(self, ending: str) -> tuple[int, ...]:
        """In the first layer that has the matrix. Some files misstate its sizes in their keys."""
        names = (f"blk.{index}{ending}" for index in range(MAX_LAYERS))
        name = next((name for name in (ending, *names) if name in self.tensors), None)
        shape = self.tensors[name].shape if name else ()
        if len(shape) < 2:
            raise damaged(self.label, f"it has no matrix {ending.lstrip('.')}")
        return shape

    def factors(self, name: str) -> list[float]:
        """One of the small tensors that stand for RoPE's options."""
        entry = self.tensors.get(name)
        if entry is None or entry.type != "F32" or entry.size > 4 * _MOST_FACTORS:
            raise damaged(self.label, f"its {name} is no short list of numbers")
        with self._open(self._paths[entry.file]) as file:
            file.seek(entry.offset)
            return [float(factor) for factor in np.frombuffer(file.read(entry.size), "<f4")]

    @property
    def quantisation(self) -> str:
        """The name that the file gives it, or else the type of most of its bytes."""
        stated = self.metadata.get("general.file_type")
        for kind in LlamaFileType:
            if kind == stated and kind != LlamaFileType.GUESSED:
                return kind.name.partition("_")[2]
        sizes: Counter[str] = Counter()
        for entry in self.tensors.values():
            sizes[entry.type] += entry.size
        return max(sizes, key=sizes.__getitem__)

    def _join(self) -> None:
        numbers = []
        for place in range(len(self._paths)):
            header = self._header(place)
            split = ConfigReader(header.metadata, self.label)
            if (count := split.size("split.count", 1, least=0) or 1) != len(self._paths):
                raise RefusedError(
                    f"{self.label} is split in {count} by its header, and in {len(self._paths)} by "
                    "its name. Keep all parts together, with names that end as they were "
                    "published, such as -00001-of-00003.gguf."
                )
            numbers.append(split.size("split.no", 0, least=0))
            if numbers[-1] == 0:
                self.metadata = header.metadata
            self.tensors |= header.tensors
        stated = self.metadata.get("split.tensors.count", len(self.tensors))
        if sorted(numbers) != list(range(len(numbers))) or stated != len(self.tensors):
            raise damaged(self.label, "its parts do not belong together")

    def _header(self, place: int) -> Header:
        path = self._paths[place]
        name = self.label if len(self._paths) == 1 else f"{path.name}, a part of {self.label},"
        with self._open(path) as file:
            return read_header(file, name, place)

    def check_kind(self) -> None:
        kind = self.metadata.get("general.type", "model")
        if kind == "adapter" or self.has(".lora_a"):
            raise RefusedError(
                f"{self.label} is a LoRA adapter, not a model. Give its base model to --model, and "
                "the adapter's original PEFT folder to --adapter."
            )
        if kind in ("mmproj", "projector") or self.architecture == "clip":
            raise RefusedError(
                f"{self.label} is a vision or audio projector, not a language model. Give the "
                "larger file that came with it, which has no mmproj in its name."
            )
        if kind != "model" or not self.tensors:
            what = "a tokenizer alone" if kind == "model" else f"of the type {kind!r:.80}"
            raise RefusedError(f"{self.label} is {what}, not a model. Give the model's own file.")


@contextmanager
def _open_local(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from error
