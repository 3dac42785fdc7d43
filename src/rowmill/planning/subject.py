"""The network that a model's name stands for, found without its weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rowmill.backends.cpu import kernels
from rowmill.backends.protocol import Network
from rowmill.backends.stored import StoredSource
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Norm, Table, Vector, Weight
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError, UnsupportedModelError
from rowmill.executors.gguf_precision import gguf_folder
from rowmill.executors.selection import resolve
from rowmill.models.adapter import load_adapter
from rowmill.models.architectures import build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import ConfigReader, read_config
from rowmill.models.hub import locate, on_disk, plain_name
from rowmill.models.shapes import known_config

log = logging.getLogger(__name__)

_SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
)


def find_network(model: str) -> Network:
    """From this machine, else from the shapes that rowmill knows by name, else from the Hub."""
    folder = on_disk(model)
    config = (None if folder else known_config(plain_name(model))) or read_config(
        locate(model, weights=False)
    )
    try:
        return build_network(config)
    except UnsupportedModelError as error:
        try:
            network = build_network(_as_llama(config))
        except RefusedError:
            raise error from None
    log.info("rowmill's engine cannot run %s, so it is sized as a Llama of the same widths.", model)
    return network


def _as_llama(config: Mapping[str, Any]) -> dict[str, Any]:
    """A mixture of experts is taken for one wide MLP."""
    options = ConfigReader(config)
    options = options.section("text_config") if "text_config" in config else options
    experts = options.size("num_local_experts", options.size("num_experts", 1))
    inner = options.size("moe_intermediate_size", options.size("intermediate_size"))
    return {name: options.values.get(name) for name in _SIZES} | {
        "model_type": "llama",
        "intermediate_size": inner * experts,
        "tie_word_embeddings": options.flag("tie_word_embeddings", True),
    }


def stored_source(settings: EngineSettings, network: Network) -> StoredSource | None:
    """The types of a GGUF file's matrices, from its header. A merged adapter's lose theirs."""
    if (folder := gguf_folder(settings.model)) is None:
        return None
    merge = load_adapter(settings.adapter, network) if settings.adapter else None
    return Checkpoint(folder, network, replace(merge, base_copies={}) if merge else None)


def settled(settings: EngineSettings) -> EngineSettings:
    """The loader's choices, also for a model that is known by its name alone."""
    if settings.backend is None and on_disk(settings.model) is None:
        backend = "cpu" if kernels.available() else "reference"
        if settings.device != "cpu" or settings.precision in ("bfloat16", "float16"):
            backend = "torch"
        settings = replace(settings, backend=backend)
    return resolve(settings)


def parameters(network: Network) -> int:
    """A tied head counts once."""
    return sum(_values(weight) for weight in network.weights)


def active_parameters(network: Network) -> int:
    """Without the experts that a token is not sent to."""
    idle = (e for own in Trace.of(network).mixtures for e in own.experts[own.active :])
    return parameters(network) - sum(_values(e.up) + _values(e.down) for e in idle)


def _values(weight: Weight) -> int:
    if isinstance(weight, Table):
        return weight.rows * weight.width
    if isinstance(weight, Vector):
        return weight.size
    if isinstance(weight, Norm):
        return weight.size * (1 + weight.centred) if weight.tensor else 0
    outputs = sum(part.outputs for part in set(weight.parts))  # keys may serve as values too
    return 0 if weight.tied else outputs * (weight.inputs + weight.bias)
