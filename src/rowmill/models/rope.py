"""The frequencies of rotary position embeddings."""

import numpy as np

from rowmill.backends.weights import Floats
from rowmill.errors import RefusedError
from rowmill.models.config import Options


def rope_frequencies(config: Options, head_size: int, context: int) -> Floats:
    """[head_size / 2] radians a position.

    Transformers 4 writes `rope_theta` beside `rope_scaling`; 5 puts both in `rope_parameters`.
    """
    if head_size % 2:
        raise RefusedError(f"RoPE needs an even head size, and config.json gives {head_size}.")
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    for options in (config, rope):
        options.expect("partial_rotary_factor", 1)
    for name, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.unsupported(name, "has one RoPE for all layers")
    spelling = "rope_type" if "rope_type" in rope.values else "type"
    rope.expect(spelling, "default", "linear", "llama3")

    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    if rope.values.get(spelling) == "linear":
        frequencies /= rope.number("factor")
    elif rope.values.get(spelling) == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise RefusedError(f"high_freq_factor in {rope.source} must exceed low_freq_factor.")
        name = "original_max_position_embeddings"
        trained = config.number(name, rope.number(name, context))
        # A pair that turned over `high` times in training keeps its speed; one that turned under
        # `low` times slows by the whole factor; those between are blended.
        turns = trained * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope.number("factor")
    return frequencies.astype(np.float32)
