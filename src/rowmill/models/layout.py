"""Which tensors a network needs, and the names and forms that checkpoints give them."""

import logging
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

from rowmill.backends.protocol import Network
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Linear, Norm, Table, Vector
from rowmill.errors import RefusedError
from rowmill.models.tensors import Mxfp4Tensor, StoredTensor

log = logging.getLogger(__name__)

FileTensor = StoredTensor | Mxfp4Tensor
_Expected = Iterator[tuple[str, tuple[int, ...]]]

# Applied in order, these bring every known name of a tensor to one spelling.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^((model|language_model|transformer|bert|roberta)\.)+", ""),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.router\.layer\.", ".router."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    )
]
# Constants that older checkpoints store, the halves that see and hear, and heads for training.
_NEVER_USED = re.compile(
    r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq|position_ids|token_type_ids)$"
    r"|^(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
    r"|^(mtp|pooler|cls|lm_head\.(dense|layer_norm|decoder))\.|^lm_head\.bias$"
)
_KEYS_AND_VALUES = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")


def spelling(name: str) -> str:
    for pattern, replacement in _SPELLINGS:
        name = pattern.sub(replacement, name)
    return name


def expected_tensors(network: Network, stored: Container[str] = ()) -> _Expected:
    """The name and stored shape of every tensor, a tied head's included. Some may come twice.

    Experts are expected in stacks, unless `stored` has the spelling of their own tensors.
    """
    for weight in network.weights:
        if isinstance(weight, Table):
            for table in filter(None, (weight, weight.plus_first_row_of)):
                yield f"{table.name}.weight", (table.skipped + table.rows, table.width)
        elif isinstance(weight, Vector):
            yield weight.name, weight.shape
        elif isinstance(weight, Norm):
            if weight.tensor:
                yield f"{weight.name}.{weight.tensor}", (weight.size,)
            if weight.centred:
                yield f"{weight.name}.bias", (weight.size,)
        else:
            yield from _of_linear(weight, stored)


def _of_linear(weight: Linear, stored: Container[str]) -> _Expected:
    order = -1 if weight.transposed else 1
    for part in weight.parts:
        place = part.stacked
        if place is None or (stored and spelling(f"{part.name}.weight") in stored):
            yield f"{part.name}.weight", (part.outputs, weight.inputs)[::order]
            if weight.bias:
                yield f"{part.name}.bias", (part.outputs,)
        else:
            yield place.name, (place.experts, *(place.outputs, weight.inputs)[::order])
            if weight.bias:
                yield f"{place.name}_bias", (place.experts, place.outputs)


def match_tensors(
    network: Network, listed: Mapping[str, StoredTensor], folder: Path
) -> dict[str, FileTensor]:
    """The stored tensor for each expected name, checked against its shape."""
    stored = {spelling(name): tensor for name, tensor in listed.items()}
    twins = {}
    if (head := network.head) and head.tied:
        pair = [spelling(f"{weight.name}.weight") for weight in (head, head.tied)]
        twins = {pair[0]: pair[1], pair[1]: pair[0]}
    tensors: dict[str, FileTensor] = {}
    unused = set(stored)
    for name, shape in dict(expected_tensors(network, stored)).items():
        own = spelling(name)
        blocks, scales = f"{own}_blocks", f"{own}_scales"
        if tensor := stored.get(own) or stored.get(twins.get(own, own)):
            tensors[name] = tensor
        elif blocks in stored and scales in stored and len(shape) == 3:
            tensors[name] = Mxfp4Tensor(stored[blocks], stored[scales])
            shape = (shape[0], shape[2], shape[1])  # unlike the plain tensor, it is not transposed
        else:
            raise RefusedError(
                f"{folder} has no tensor {name}, which its config.json calls for. "
                "Check that the config and the weights belong together."
            )
        tensors[name].check(shape, "config.json")
        unused -= {own, blocks, scales}
    unused = {name for name in unused if not _NEVER_USED.search(name)}
    if unused and any(attention.borrowed for attention in Trace.of(network).attentions):
        # The layers that borrow a cache are published with projections that they never use.
        unused = {name for name in unused if not _KEYS_AND_VALUES.search(name)}
    if unused:
        log.warning(
            "config.json has no use for %d of the tensors in %s, such as %s. They are ignored.",
            len(unused),
            folder,
            stored[min(unused)].name,
        )
    return tensors
