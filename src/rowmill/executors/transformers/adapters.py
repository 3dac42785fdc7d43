"""LoRA adapters on a model of Transformers', through PEFT."""

from typing import Any

from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.extras import require
from rowmill.models.hub import locate_adapter


def with_adapters(model: Any, settings: EngineSettings) -> Any:
    """`settings.adapter` merged, and `settings.adapters` ready for `select`."""
    if settings.adapter:
        model = _attach(model, settings.adapter, _name(0)).merge_and_unload()
    for index, adapter in enumerate(settings.adapters.values(), start=1):
        model = _attach(model, adapter, _name(index))
    return model


def select(model: Any, index: int) -> None:
    """Use the adapter of that index, counted from 1, or the base model for 0."""
    if index:
        model.base_model.enable_adapter_layers()
        model.base_model.set_adapter(_name(index))
    else:
        model.base_model.disable_adapter_layers()


def _name(index: int) -> str:
    return f"adapter{index}"


def _attach(model: Any, adapter: str, name: str) -> Any:
    peft = require("peft", extra="torch", purpose="An adapter on the transformers backend")
    folder = str(locate_adapter(adapter))
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        if config.peft_type != "LORA":
            raise RefusedError(f"{adapter} is not a LoRA adapter, and rowmill loads no other kind.")
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.PeftModel(model, config, name)
        report = model.load_adapter(folder, name, torch_device="cpu")
    except (ValueError, RuntimeError, KeyError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".:")
        raise _mismatch(adapter, reason) from error
    if odd := [*report.unexpected_keys, *report.missing_keys]:  # PEFT would go on without them
        raise _mismatch(adapter, f"only one of the two has {odd[0]}")
    return model


def _mismatch(adapter: str, reason: str) -> RefusedError:
    return RefusedError(
        f"{adapter} does not fit the model ({reason}). Use the base model that it was trained on."
    )
