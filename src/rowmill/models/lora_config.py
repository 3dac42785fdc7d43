"""What a PEFT adapter_config.json asks for. An option is followed, known to be idle, or refused."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError
from rowmill.json_files import read_json
from rowmill.models.config import ConfigReader

_FOLLOWED = frozenset(
    {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
)
# These concern training or bookkeeping. PEFT sets fan_in_fan_out from the layer's own type.
_IDLE = frozenset(
    {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"}
    | {"inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core"}
    | {"qalora_group_size", "eva_config", "corda_config", "loftq_config", "lora_ga_config"}
    | {"astra_config", "velora_config", "monteclora_config"}
)
# These act only on some models. The adapter's tensors show whether they did.
_CONDITIONAL = frozenset({"bias", "modules_to_save", "ensure_weight_tying"})
# Other initialisations (PiSSA, OLoRA, LoftQ, CorDA, Astra, LoRA-GA) change the base weights too.
_ALLOWED: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class LoraConfig:
    def __init__(self, path: Path) -> None:
        values = read_json(path)
        self._options = ConfigReader(values, str(path))
        # An option that is unknown here may come from a later PEFT: it is safe only when off.
        others = values.keys() - _FOLLOWED - _IDLE - _CONDITIONAL
        for name in sorted(others, key=lambda name: (name != "peft_type", name)):
            value = values[name]
            if name == "init_lora_weights" and isinstance(value, str):
                value = value.lower()
            if value not in _ALLOWED.get(name, (None, False, [], {})):
                raise self._refusal(name)

    def check_tensor(self, name: str, tied_head: str | None) -> None:
        """Refuse the option that made PEFT save this tensor, if it is more than plain LoRA.

        `tied_head` names the output head, if it shares the embedding's weights.
        """
        values = self._options.values
        if name.endswith(".bias") and values.get("bias") not in (None, "none"):
            raise self._refusal("bias")
        saved = values.get("modules_to_save") or []
        modules = saved if isinstance(saved, list) else [saved]
        if any(f"{module}." in name for module in modules):
            raise self._refusal("modules_to_save")
        if tied_head and values.get("ensure_weight_tying") and f".{tied_head}.lora_" in name:
            raise self._refusal("ensure_weight_tying")  # PEFT then adapts the embedding as well

    def rank(self, module: str) -> int:
        pattern = self._options.section("rank_pattern")
        key = self._pattern_key(pattern, module)
        return self._options.size("r", 8) if key is None else pattern.size(key)

    def scale(self, module: str) -> float:
        pattern = self._options.section("alpha_pattern")
        key = self._pattern_key(pattern, module)
        alpha = self._options.number("lora_alpha", 8) if key is None else pattern.number(key)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._options.flag("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would wrap this module, and so use its tensors."""
        values = self._options.values
        if self._selects(values.get("exclude_modules") or [], module):
            return False
        targets, layers = values.get("target_modules"), values.get("layers_to_transform")
        if targets is None or targets == "all-linear":
            return True
        if not self._selects(targets, module):
            return False
        if layers in (None, []) or module in targets:
            return True
        index = re.search(r"\.(\d+)\.", module)
        return bool(index and int(index[1]) in (layers if isinstance(layers, list) else [layers]))

    def _refusal(self, name: str) -> RefusedError:
        value = json.dumps(self._options.values[name])[:80]
        return RefusedError(
            f"{name} in {self._options.source} is {value}, which rowmill does not implement. Merge "
            "the adapter with PEFT's merge_and_unload, save the result, and give that folder to "
            "--model."
        )

    def _selects(self, selector: Any, module: str) -> bool:
        if isinstance(selector, list):
            return any(module == name or module.endswith(f".{name}") for name in selector)
        return self._matches(str(selector), module)

    def _pattern_key(self, pattern: ConfigReader, module: str) -> str | None:
        return next(
            (key for key in pattern.values if self._matches(rf"(.*\.)?({key})", module)), None
        )

    def _matches(self, expression: str, module: str) -> bool:
        try:
            return re.fullmatch(expression, module) is not None
        except re.error as error:
            raise RefusedError(
                f"{self._options.source} holds a bad regular expression, {expression!r}: {error}."
            ) from error
