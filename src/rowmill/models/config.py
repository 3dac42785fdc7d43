"""A checkpoint's config, and checked access to the options in it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.json_files import read_json

MAX_SIZE = 2**24  # of any one dimension
DEFAULT_CONTEXT = 32_768
_CONTEXT_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "context_length",
)


def read_config(folder: str | Path) -> dict[str, Any]:
    return read_json(Path(folder) / "config.json")


def stated_context(config: Mapping[str, Any]) -> int:
    """For an architecture that we lack. One with ALiBi or a recurrent state may state none."""
    stated = (config.get(name) for name in _CONTEXT_NAMES)
    return next((size for size in stated if isinstance(size, int) and size > 0), DEFAULT_CONTEXT)


def end_tokens(folder: str | Path) -> tuple[int, ...]:
    """Every token that either config says ends a text."""
    tokens: list[int] = []
    for path in (Path(folder) / "config.json", Path(folder) / "generation_config.json"):
        config = read_json(path) if path.is_file() else {}
        value = config.get("eos_token_id")
        if value is None:
            value = ConfigReader(config).section("text_config").values.get("eos_token_id")
        listed = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in listed):
            raise RefusedError(f"eos_token_id in {path} must be token ids, not {value!r}.")
        tokens += [token for token in listed if token >= 0]  # some configs spell "none" as -1
    return tuple(dict.fromkeys(tokens))


@dataclass(frozen=True)
class ConfigReader:
    """Reads options by type. One that is absent or null takes its default, if it has one."""

    values: Mapping[str, Any]
    source: str = "config.json"

    def with_defaults(self, **defaults: object) -> "ConfigReader":
        """For the options that are absent. One that is null stays so, which may turn it off."""
        return ConfigReader({**defaults, **self.values}, self.source)

    def with_values(self, **values: object) -> "ConfigReader":
        """In place of whatever the config states for them."""
        return ConfigReader({**self.values, **values}, self.source)

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def size(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self._get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(name, f"a whole number from {least} to {most:,}")
        return value

    def items(self, name: str, count: int | None = None) -> list[Any]:
        """A list, which is empty by default."""
        value = self._get(name, [])
        if not isinstance(value, list) or count not in (None, len(value)):
            raise self._wrong(name, "a list" if count is None else f"a list of {count} entries")
        return value

    def numbers(self, name: str, count: int) -> list[float]:
        return [
            ConfigReader({name: item}, self.source).number(name) for item in self.items(name, count)
        ]

    def check_divides(self, name: str, part: int, whole_name: str, whole: int) -> None:
        if whole % part:
            raise RefusedError(
                f"{name} ({part}) in {self.source} must divide {whole_name} ({whole})."
            )

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self._wrong(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            raise self._wrong(name, "true or false")
        return bool(value)

    def section(self, name: str) -> "ConfigReader":
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self._wrong(name, "an object")
        return ConfigReader(value, f"{name} of {self.source}")

    def expect(self, name: str, *supported: object) -> None:
        """Refuse any value but those supported, of which the first is the default."""
        if self._get(name, supported[0]) not in supported:
            choices = " or ".join(json.dumps(value) for value in supported)
            raise self.unsupported(name, f"implements only {choices}")

    def unsupported(self, name: str, reason: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{name} in {self.source} is {json.dumps(self.values.get(name))[:80]}, and rowmill's "
            f"engine {reason}. Use another model, or the slower --backend transformers."
        )

    def _get(self, name: str, default: object) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def _wrong(self, name: str, wanted: str) -> RefusedError:
        found = f"not {self.values[name]!r:.80}" if name in self.values else "but is missing"
        return RefusedError(f"{name} in {self.source} must be {wanted}, {found}.")
