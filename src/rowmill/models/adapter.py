"""PEFT's LoRA adapters, as low-rank terms for a network's linear layers."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rowmill.backends.protocol import Adapter, Network
from rowmill.backends.weights import Linear, LowRank, Table
from rowmill.errors import RefusedError
from rowmill.models.digest import file_digest, text_digest
from rowmill.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rowmill.models.hub import locate_adapter, plain_name
from rowmill.models.lora_config import LoraConfig
from rowmill.models.tensors import StoredTensor, list_tensors

log = logging.getLogger(__name__)

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+?)(?:\.(lora_A|lora_B|base_layer))?\.weight")
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")  # inference reads none


@dataclass(frozen=True)
class LoadedAdapter:
    key: str  # changes with the adapter's weights or options
    terms: Adapter
    # PEFT saves the embeddings whole when it adapts one. By the checkpoint's names.
    base_copies: Mapping[str, StoredTensor] = field(default_factory=dict)


def adapter_key(adapter: str | Path) -> str:
    folder = locate_adapter(adapter)
    return text_digest(file_digest(folder / ADAPTER_CONFIG), file_digest(folder / ADAPTER_WEIGHTS))


def adapter_bytes(adapter: str | Path) -> int:
    """The memory of its terms in float32, from the file's header alone."""
    tensors = list_tensors(locate_adapter(adapter) / ADAPTER_WEIGHTS).values()
    return 4 * sum(math.prod(tensor.shape) for tensor in tensors if ".lora_" in tensor.name)


def load_adapter(adapter: str | Path, network: Network) -> LoadedAdapter:
    """Every tensor that inference reads is put to use, or the adapter is refused."""
    folder = locate_adapter(adapter)
    adapter = plain_name(str(adapter))
    config = LoraConfig(folder / ADAPTER_CONFIG)
    linears = [weight for weight in network.weights if isinstance(weight, Linear)]
    owners = {part.name: weight for weight in linears for part in weight.parts}
    shapes = {part.name: (part.outputs, w.inputs) for w in linears for part in w.parts}
    embeddings = {w.name: (w.rows, w.width) for w in network.weights if isinstance(w, Table)}
    if network.head:
        embeddings[network.head.name] = shapes[network.head.name]

    tied_head = network.head.name if network.head and network.head.tied else None
    halves: dict[str, dict[str, StoredTensor]] = {}
    base_copies = {}
    for name, tensor in list_tensors(folder / ADAPTER_WEIGHTS).items():
        if _TRAINING_STATE.search(name):
            continue
        config.check_tensor(name, tied_head)
        module, role = match.groups() if (match := _TENSOR_NAME.fullmatch(name)) else ("", "")
        if ".experts." in name or (module in owners and not owners[module].adaptable):
            raise RefusedError(
                f"{adapter} adapts an expert or its router ({name}), which rowmill cannot do. "
                "Merge it with PEFT's merge_and_unload, and give the saved folder to --model."
            )
        if role in ("lora_A", "lora_B") and module in shapes:
            halves.setdefault(module, {})[role] = tensor
        elif role in ("base_layer", None) and module in embeddings:
            tensor.check(embeddings[module], "the model")
            base_copies[f"{module}.weight"] = tensor
        elif "lora_embedding" in name:
            raise RefusedError(
                f"{adapter} adapts an embedding ({name}), and rowmill adapts only linear layers. "
                "Merge it with PEFT's merge_and_unload, and give the saved folder to --model."
            )
        else:
            raise RefusedError(
                f"{name} in {adapter} matches no linear layer of the model. "
                "Use the base model that the adapter was trained on."
            )
    if not halves:
        raise RefusedError(f"{adapter} holds no LoRA weights, so it would change nothing.")

    terms = {}
    for module, pair in halves.items():
        if len(pair) < 2:
            raise RefusedError(f"{adapter} has only one of lora_A and lora_B for {module}.")
        if not config.targets(module):
            raise RefusedError(
                f"{adapter} has weights for {module}, which target_modules, exclude_modules or "
                f"layers_to_transform in its {ADAPTER_CONFIG} leave out. Make the two agree."
            )
        (outputs, inputs), rank = shapes[module], config.rank(module)
        pair["lora_A"].check((rank, inputs), f"this model at rank {rank}")
        pair["lora_B"].check((outputs, rank), f"this model at rank {rank}")
        up = pair["lora_B"].read() * np.float32(config.scale(module) * owners[module].scale)
        terms[module] = LowRank(down=pair["lora_A"].read(), up=up)
    if not any(term.up.any() for term in terms.values()):
        log.warning(
            "%s changes nothing: its lora_B weights are all zero, as before training.", adapter
        )
    return LoadedAdapter(adapter_key(folder), terms, base_copies)
