"""The memory that the cpu backend takes, from a network's description alone."""

import numpy as np

from rowmill.backends.cpu.contents import Contents
from rowmill.backends.cpu.formats import cache_format, fastest_format
from rowmill.backends.cpu.packing import W8A16, Format, round_up
from rowmill.backends.cpu.program import Dispatch, Multiply, Program, Recur
from rowmill.backends.protocol import PAGE_SIZE, Network, Shape
from rowmill.backends.weights import Experts, Recurrence, ShortConvolution

_LOGIT_ROWS = 64  # as in csrc/head.cpp
_WAVE_ROWS = 448  # the most in a wave of experts on four threads: see csrc/experts.cpp
_STRIP = 32  # as in csrc/kernels.h
_SCALES_A_TOKEN = 3


def weights_bytes(network: Network, precision: str, source: object = None) -> int:
    """`source` may be a StoredSource. None of its weights is read."""
    return Contents(network, precision, tied=True, source=source).size


def page_bytes(shape: Shape, precision: str) -> int:
    """Over all of `shape.caches`, with a window or without, if no layer's weights widen it."""
    layers = fastest_format(precision) if shape.causal or precision == "float32" else W8A16
    return PAGE_SIZE * sum(
        cache.kv_heads * _head_bytes(cache.head_size, layers) for cache in shape.caches
    )


def _head_bytes(head_size: int, layers: Format) -> int:
    value_bytes = np.dtype(cache_format(head_size, layers)).itemsize
    return 2 * round_up(head_size, 16) * value_bytes + 4 * _SCALES_A_TOKEN


def state_bytes(shape: Shape) -> int:
    """Of one sequence: `Shape.state_bytes`, but for padding that published sizes do not need."""
    values = 0
    for state in shape.states:
        (kept, channels), (heads, key_size, head_size) = state.history, state.memory
        values += round_up(kept * channels, 16) + heads * key_size * round_up(head_size, _STRIP)
    return 4 * values


def scratch_bytes(network: Network, step_tokens: int, sequences: int) -> int:
    """For the largest step, if it draws a token for each sequence, or pools the last layer."""
    program = Program(network)
    homes, operations = set(program.homes().values()), program.operations
    outputs = sequences if network.head else step_tokens
    tensors = sum(home.width * (outputs if home.outputs_only else step_tokens) for home in homes)
    widest = max(op.weight.inputs for op in operations if isinstance(op, Multiply))
    routed = (_routing(op.experts, step_tokens) for op in operations if isinstance(op, Dispatch))
    convolved = (_convolved(op.recurrence) for op in operations if isinstance(op, Recur))
    logits = min(sequences, _LOGIT_ROWS) * network.head.outputs if network.head else 0
    by_token = widest + max(convolved, default=0)
    return 4 * (tensors + step_tokens * by_token + max(routed, default=0) + logits)


def _routing(experts: Experts, tokens: int) -> int:
    """Floats: the router's input, logits and picks, the normed rows, and one wave's tensors."""
    hidden, inner = experts.router.inputs, experts.experts[0].down.inputs
    wave = min(_WAVE_ROWS, tokens * experts.active) * (max(hidden, inner) + inner + hidden)
    return tokens * (2 * hidden + len(experts.experts) + 4 * experts.active) + wave


def _convolved(layer: Recurrence) -> int:
    """Floats for each token, between the convolution and the scan."""
    if isinstance(layer, ShortConvolution):
        return 0
    return layer.convolution.kernel.shape[0] + 2 * layer.heads
