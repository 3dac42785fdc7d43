"""The files of a model's or an adapter's folder, and what to say when one is missing."""

from collections.abc import Iterable
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.json_files import read_json
from rowmill.models.gguf.index import is_gguf, read_index

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Beside the config, whichever of these a repository has.
COMPANIONS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
OLDER_TOKENIZER = ("vocab.json", "merges.txt", "added_tokens.json")  # in place of tokenizer.json
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise RefusedError(f"{index} has no weight_map. Download it again.")
    for name in shards.values():
        plain = isinstance(name, str) and not set(name) & set("/\\:\0")
        if not plain or not name.endswith(".safetensors"):
            raise RefusedError(f"{index} names {name!r:.80}: not a safetensors file beside it.")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    """Refused unless all are there. A GGUF model's lie outside its folder, and are not checked."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if is_gguf(folder):
        return [Path(file) for file in read_index(folder).files]
    if not (folder / INDEX).is_file():
        raise no_weights(str(folder), (path.name for path in folder.iterdir()))
    shards = [folder / name for name in shard_names(folder / INDEX)]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise RefusedError(
            f"{folder} lacks {len(missing)} of its {len(shards)} shards, such as {missing[0]}. "
            "Finish the download."
        )
    return shards


def has_weights(folder: Path) -> bool:
    try:
        return bool(weight_files(folder))
    except RefusedError:
        return False


def check_adapter_files(adapter: str, names: set[str]) -> None:
    if ADAPTER_CONFIG not in names:
        raise RefusedError(f"{adapter} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
    if ADAPTER_WEIGHTS not in names:
        if "adapter_model.bin" in names:
            raise RefusedError(
                f"{adapter} has its weights only as a pickle, which can run code, so rowmill does "
                "not load it. If you trust it, load it with PEFT and call save_pretrained."
            )
        raise RefusedError(f"{adapter} has no {ADAPTER_WEIGHTS}. Download its weights.")


def no_weights(model: str, names: Iterable[str]) -> RefusedError:
    if any(name.endswith(_PICKLES) and name != "training_args.bin" for name in names):
        return RefusedError(
            f"{model} has its weights only as a pickle, which can run code, so rowmill does not "
            "load it. If you trust it, load it with Transformers and call save_pretrained, which "
            "writes safetensors."
        )
    return RefusedError(f"{model} has neither {WEIGHTS} nor {INDEX}. Download its weights.")


def no_config(model: str, names: Iterable[str]) -> RefusedError:
    if ADAPTER_CONFIG in names:
        return RefusedError(
            f"{model} is an adapter. Give it to --adapter, and its base model to --model."
        )
    return RefusedError(
        f"{model} has no config.json. A model is a Hub id, a folder that save_pretrained wrote, "
        "a .gguf file, or ollama:NAME."
    )
