"""The file that marks a folder as a GGUF model's, and says where its tensors are."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.json_files import read_json

INDEX = "gguf.json"


@dataclass(frozen=True)
class Origin:
    """Where a model's files are, and what their source says of them."""

    label: str  # what messages call the model
    paths: tuple[Path, ...]
    identity: str | None = None  # of their contents
    chat_hint: str = ""  # Ollama's own template, or the name of its renderer
    system: str = ""  # the message that Ollama would add


@dataclass(frozen=True)
class TensorEntry:
    file: int  # its place in `GgufIndex.files`
    type: str  # ggml's name for it
    shape: tuple[int, ...]  # as NumPy orders it, which is the reverse of GGUF
    offset: int  # of its first byte in the file
    size: int  # in bytes


@dataclass(frozen=True)
class GgufIndex:
    label: str
    files: tuple[str, ...]
    identity: str | None
    architecture: str
    quantisation: str  # such as Q4_K_M
    tensors: Mapping[str, TensorEntry]
    notes: tuple[str, ...]  # what had to be assumed
    derived: tuple[str, ...]  # the folder's other files

    def text(self) -> str:
        return json.dumps(asdict(self))


def is_gguf(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def read_index(folder: Path) -> GgufIndex:
    values = read_json(folder / INDEX)
    try:
        tensors = {
            name: TensorEntry(**entry | {"shape": tuple(entry["shape"])})
            for name, entry in values["tensors"].items()
        }
        lists = {name: tuple(values[name]) for name in ("files", "notes", "derived")}
        values.update(lists, tensors=tensors)
        return GgufIndex(**values)
    except (TypeError, KeyError, AttributeError) as error:
        raise RefusedError(f"{folder / INDEX} is damaged. Delete its folder.") from error
