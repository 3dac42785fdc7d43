"""A job's settings, under the names of their flags."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from rowmill.engine.request import check_integer, check_number
from rowmill.engine.settings import DEFAULT_MODEL, EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.pool import DEFAULT_TIMEOUT
from rowmill.sizes import parse_size
from rowmill.tasks.picking import Pick, check_pick

PathLike = str | os.PathLike[str]

LABEL_MODES = ("score", "generate")
SAMPLE_ROWS = 48
GENERATION = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "stop",
    "seed",
)
SAMPLING = (*GENERATION, "n")
READING = ("format", "encoding", "delimiter", "header_row", "sheet")
_TEXTS = ("prompt", "system", "text_field", "label_field", "output_prefix", "ray")
_PATHS = ("model", "adapter", "prompt_file", "report")


def flag(name: str) -> str:
    return "-n" if name == "n" else "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """None stands for a flag that was not given. Making one checks it."""

    sample: int | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    output_prefix: str | None = None
    limit: int | None = None
    strict: bool = False

    prompt: str | None = None
    prompt_file: PathLike | None = None
    system: str | None = None
    raw: bool = False
    text_field: str | None = None
    labels: Sequence[str] | None = None
    label_mode: str | None = None
    label_field: str | None = None
    schema: object = None  # a file, a dict or a Pydantic model
    max_input_tokens: int | None = None

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    stop: Sequence[str] | None = None
    seed: int | None = None
    n: int | None = None
    pick: Pick | None = None

    model: PathLike = DEFAULT_MODEL
    adapter: PathLike | None = None
    devices: Sequence[str] | None = None
    threads: int | None = None
    cache_memory: int | str | None = None
    precision: str | None = None
    backend: str | None = None
    batch_size: int | None = None
    mock: bool = False
    ray: str | None = None
    workers: int | None = None

    timeout: float = DEFAULT_TIMEOUT
    restart: bool = False
    report: PathLike | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                advice = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known)}."
                raise RefusedError(f"A job has no setting {name!r}. {advice}")
        given = {name: value for name, value in keywords.items() if value is not None}
        if isinstance(given.get("sample"), bool):
            given["sample"] = SAMPLE_ROWS if given["sample"] else None
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        return cls(**given)

    def __post_init__(self) -> None:
        self._check_kinds(_TEXTS, (str,), "a string")
        self._check_kinds(_PATHS, (str, os.PathLike), "a string or a path")
        self._check_kinds(("labels", "stop", "devices"), (list, tuple), "a list of strings")
        self._check_kinds(("strict", "raw", "mock", "restart"), (bool,), "True or False")
        for name, value in self.given("sample", "limit", "max_input_tokens", "workers").items():
            check_integer(flag(name), value, 1)
        check_number("--timeout", self.timeout, 0.01, 1e9)
        if self.pick is not None:
            check_pick(self.pick)
        if self.label_mode not in (None, *LABEL_MODES):
            raise RefusedError(f"--label-mode is score or generate, not {self.label_mode!r}.")
        if self.prompt is not None and self.prompt_file is not None:
            raise RefusedError("Give --prompt or --prompt-file, not both.")
        if self.workers is not None and self.ray is None:
            raise RefusedError(
                "--workers counts the workers on a Ray cluster, so it needs --ray. On this "
                "machine, name a device for each worker, as in --devices cpu cpu."
            )

    def _check_kinds(self, names: Sequence[str], kinds: tuple[type, ...], words: str) -> None:
        for name, value in self.given(*names).items():
            if not isinstance(value, kinds):
                raise RefusedError(f"{name} must be {words}, not {value!r:.60}.")

    def given(self, *names: str) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in names}
        return {name: v for name, v in values.items() if v is not None and v is not False}

    def engine_settings(self) -> EngineSettings:
        return EngineSettings(
            model=os.fspath(self.model),
            backend=self.backend,
            precision=self.precision,
            threads=self.threads,
            cache_memory=None if self.cache_memory is None else parse_size(self.cache_memory),
            batch_size=self.batch_size,
            adapter=None if self.adapter is None else os.fspath(self.adapter),
        )


MAX_TEXT_FILE_BYTES = 16 * 2**20


def read_text_file(path: PathLike, name: str) -> str:
    """A prompt or a schema, as an editor or PowerShell saves it."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_TEXT_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise RefusedError(f"{flag(name)} {path!s:.200} cannot be read: {reason}.") from error
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise RefusedError(f"{flag(name)} {path} is over {MAX_TEXT_FILE_BYTES // 2**20} MiB.")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise RefusedError(f"{flag(name)} {path} is not UTF-8. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
