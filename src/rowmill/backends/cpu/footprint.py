"""The memory that the cpu backend takes, from a network's description alone."""

from rowmill.backends.cpu.contents import Contents
from rowmill.backends.cpu.packing import round_up
from rowmill.backends.cpu.program import Multiply, Program
from rowmill.backends.protocol import PAGE_SIZE, Network, Shape

_LOGIT_ROWS = 64  # as in csrc/model.cpp
_SCALES_A_TOKEN = 3


def weights_bytes(network: Network, precision: str) -> int:
    return Contents(network, precision, tied=True).size


def page_bytes(shape: Shape, precision: str) -> int:
    value_bytes = 2 if precision == "int8" else 4
    head_bytes = 2 * round_up(shape.head_size, 16) * value_bytes + 4 * _SCALES_A_TOKEN
    return PAGE_SIZE * shape.layers * shape.kv_heads * head_bytes


def scratch_bytes(network: Network, step_tokens: int, sequences: int) -> int:
    """For the largest step, if it draws a token for each sequence."""
    program = Program(network)
    homes = set(program.homes().values())
    tensors = sum(home.width * (sequences if home.outputs_only else step_tokens) for home in homes)
    widest = max(op.weight.inputs for op in program.operations if isinstance(op, Multiply))
    logits = min(sequences, _LOGIT_ROWS) * network.shape.vocabulary
    return 4 * (tensors + step_tokens * widest + logits)
