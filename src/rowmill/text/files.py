"""The tokenizer's files in a checkpoint folder, in the spellings that are in use."""

from pathlib import Path
from typing import Any

import tokenizers

from rowmill.errors import RefusedError
from rowmill.json_files import read_json

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_WRITE_ONE = (
    "Transformers writes one with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RefusedError(f"{path} could not be read: {error}.") from error


def _read_object(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with special_tokens_map.json where it is of the older kind."""
    settings = _read_object(folder / "tokenizer_config.json")
    older = _read_object(folder / "special_tokens_map.json")
    return older | settings if "added_tokens_decoder" in settings else settings | older


def _spelling(entry: object) -> str | None:
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) and content else None


def special_names(settings: dict[str, Any]) -> dict[str, str]:
    """The named tokens that a chat template may use, such as bos_token."""
    extra = settings.get("extra_special_tokens")
    entries = settings | extra if isinstance(extra, dict) else settings
    return {
        name: spelling
        for name, entry in entries.items()
        if name.endswith("_token") and (spelling := _spelling(entry))
    }


def read_chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _read(path)
    source = settings.get("chat_template")
    if not source:
        source = _read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        source = {e.get("name"): e.get("template") for e in source if isinstance(e, dict)}
    if isinstance(source, dict):
        if "default" not in source:
            raise RefusedError(
                f"{folder} has chat templates named {', '.join(map(str, source))}, but none named "
                "default. Save the one to use as chat_template.jinja in that folder."
            )
        source = source["default"]
    return source if isinstance(source, str) and source else None


def read_backend(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    whole, vocabulary, merges = (folder / n for n in ("tokenizer.json", "vocab.json", "merges.txt"))
    if not whole.exists() and not (vocabulary.exists() and merges.exists()):
        raise RefusedError(f"{folder} has no tokenizer.json. {_WRITE_ONE}")
    try:
        if whole.exists():
            backend = tokenizers.Tokenizer.from_str(_read(whole))
        else:
            backend = _byte_level_bpe(vocabulary, merges, settings)
        _add_declared_tokens(backend, settings)
    except RefusedError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise RefusedError(
            f"The tokenizer in {folder} could not be read ({error}). Fetch its files again."
        ) from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _byte_level_bpe(
    vocabulary: Path, merges: Path, settings: dict[str, Any]
) -> tokenizers.Tokenizer:
    """Only GPT-2's rules follow from these two files: other families split words differently."""
    kind = str(settings.get("tokenizer_class") or "GPT2Tokenizer")
    if not kind.startswith("GPT2Tokenizer"):
        raise RefusedError(f"{vocabulary.parent} has a {kind} but no tokenizer.json. {_WRITE_ONE}")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    if backend.token_to_id("<|endoftext|>") is not None:
        backend.add_special_tokens(["<|endoftext|>"])
    if "added_tokens_decoder" not in settings:
        added = _read_object(vocabulary.with_name("added_tokens.json"))
        special = _special_spellings(settings)
        for spelling in sorted(added, key=added.__getitem__):  # ids are given out in order
            backend.add_tokens([tokenizers.AddedToken(spelling, special=spelling in special)])
    return backend


def _add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Tokens that the settings declare and tokenizer.json lacks, as Transformers adds them."""
    known = {entry.content: entry for entry in backend.get_added_tokens_decoder().values()}
    declared = settings.get("added_tokens_decoder") or {}
    for _, entry in sorted(declared.items(), key=lambda item: int(item[0])):
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
            known[entry["content"]] = tokenizers.AddedToken(entry["content"], **flags)
            backend.add_tokens([known[entry["content"]]])
    if missing := [spelling for spelling in _special_spellings(settings) if spelling not in known]:
        backend.add_special_tokens(missing)


def _special_spellings(settings: dict[str, Any]) -> list[str]:
    spellings: list[str | None] = [*special_names(settings).values()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            spellings += map(_spelling, settings[key])
    return [spelling for spelling in dict.fromkeys(spellings) if spelling]
