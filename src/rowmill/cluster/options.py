"""From LLMEngine's paths and options, which are strings, to settings."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rowmill.checks import check_number
from rowmill.cluster.address import parse_address
from rowmill.cluster.values import check_type
from rowmill.declarations import Option, declared
from rowmill.engine.request import Sampling
from rowmill.errors import RefusedError
from rowmill.json_files import read_json
from rowmill.models.files import weight_files
from rowmill.models.gguf.folder import part_names
from rowmill.options import Options, group
from rowmill.paths import expanded

log = logging.getLogger(__name__)


def _seconds(text: str) -> float:
    check_number("A time in seconds", seconds := float(text), 0.01, 10**6)
    return seconds


def _link(read: Callable[[str], Any], help: str) -> Option:
    return Option(None, read, None, help, "link")


MODEL = {
    name: declared(Options)[name] for name in group("model") if name not in ("model", "revision")
}
# The caller draws each token, and so decides when to stop.
SAMPLING = {
    name: declared(Options)[name]
    for name in group("generation")
    if name not in ("max_new_tokens", "stop")
}
LINK = {
    "listen": _link(parse_address, "the address at which other engines can link to this one"),
    "link_secret": _link(str, "shared by linked engines"),
    "link_ca": _link(str, "a PEM file of whom to trust; links to other engines then use TLS"),
    "tls_cert": _link(str, "a PEM certificate, with which this engine listens by TLS"),
    "tls_key": _link(str, "its private key"),
    "link_timeout": _link(_seconds, "the longest wait for a linked engine's next byte"),
    "expire_seconds": _link(_seconds, "how long a prompt waits to be pulled"),
}

# Settings of a generation_config.json that would change the tokens, with the values that do not.
_NEUTRAL = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # those of Transformers


def check_options(options: object) -> None:
    check_type("options", options, dict, "a dict of strings")
    assert isinstance(options, dict)
    for name, value in options.items():
        check_type("An option's name", name, str, "a str")
        check_type(f"The option {name!r}", value, str, "a str")


def among(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def model_from(paths: Sequence[str]) -> str:
    """One id or folder stays as it is. Shards become their folder, if they are all of it."""
    if not paths:
        raise RefusedError("model_paths is empty. Give a model's id or folder, or its shards.")
    if len(paths) == 1 and not paths[0].endswith(".safetensors"):
        return paths[0]
    if len(paths) > 1 and sorted(paths) == part_names(paths[0]):
        return min(paths)
    # Not resolved: in the Hub's cache a shard is a link to a blob that lies elsewhere.
    shards = {Path(os.path.abspath(expanded(path))) for path in paths}  # noqa: PTH100
    for shard in shards:
        if not shard.is_file():
            raise RefusedError(
                f"{shard} is not a file. Give one model, or one checkpoint's shards."
            )
    folder = min(shards).parent
    if shards != set(wanted := weight_files(folder)):
        names = ", ".join(shard.name for shard in wanted)
        raise RefusedError(f"The checkpoint in {folder} is made of {names}. Give exactly those.")
    return str(folder)


def sampling_from(path: str | None, given: Mapping[str, Any]) -> Sampling:
    """The file's settings, read as Transformers reads them, under those that were `given`."""
    values = {} if path is None else _generation_config(expanded(path))
    return Sampling(max_new_tokens=2**31, **(values | dict(given)))


def _generation_config(path: Path) -> dict[str, Any]:
    config = {name: value for name, value in read_json(path).items() if value is not None}
    for name, neutral in _NEUTRAL.items():
        if config.get(name, neutral) != neutral:
            raise RefusedError(f"{path} sets {name}, which rowmill does not offer. Remove it.")
    if not isinstance(do_sample := config.get("do_sample", False), bool):
        raise RefusedError(f"do_sample in {path} must be true or false, not {do_sample!r:.80}.")
    values = among(config, SAMPLING)
    if do_sample:
        return _SAMPLING_DEFAULTS | values
    if unused := [n for n, v in _SAMPLING_DEFAULTS.items() if values.pop(n, v) != v]:
        log.warning('%s has no "do_sample": true, so %s is not used.', path, " and ".join(unused))
    return values
