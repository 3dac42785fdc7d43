"""The frequencies of rotary position embeddings."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.weights import Floats
from rowmill.errors import RefusedError
from rowmill.models.config import ConfigReader

_TRAINED = "original_max_position_embeddings"
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Rope:
    frequencies: Floats  # [pairs] radians a position
    gain: float = 1.0  # of cosines and sines
    long: Floats | None = None  # LongRoPE's, for a sequence of over `long_after` tokens
    long_after: int | None = None


def rope_section(config: ConfigReader) -> ConfigReader:
    """Transformers 4 writes `rope_theta` beside `rope_scaling`; 5 has both in `rope_parameters`."""
    return config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )


def rope_kind(section: ConfigReader) -> object:
    return section.values.get(_kind_key(section))


def read_rope(
    config: ConfigReader,
    head_size: int,
    section: ConfigReader | None = None,
    *,
    partial: bool = False,
) -> Rope:
    """`partial` says whether the family can leave the end of each head unturned."""
    rope = section or rope_section(config)
    for name, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.unsupported(name, "has one RoPE for all layers of this model type")
    rope.expect(_kind_key(rope), *_KINDS)
    kind, name = rope_kind(rope), "partial_rotary_factor"
    stating = rope if rope.has(name) else config
    if not partial and kind != "proportional":
        stating.expect(name, 1)
    turned = int(head_size * stating.number(name, 1))
    size = head_size if kind == "proportional" else turned
    if size % 2 or not 0 < turned <= head_size:
        raise RefusedError(
            f"RoPE needs an even head size, and config.json turns {turned} of {head_size} values."
        )

    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    context = config.size("max_position_embeddings")
    trained = config.number(_TRAINED, rope.number(_TRAINED, context))
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "proportional":
        frequencies[turned // 2 :] = 0
        frequencies /= rope.number("factor", 1)
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise RefusedError(f"high_freq_factor in {rope.source} must exceed low_freq_factor.")
        # A pair that turned over `high` times in training keeps its speed; one that turned under
        # `low` times slows by the whole factor; those between are blended.
        turns = trained * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope.number("factor")
    elif kind in ("yarn", "longrope"):
        if theta <= 1 or trained <= 1:
            raise RefusedError(f"rope_theta and {_TRAINED} in {config.source} must exceed 1.")
        factor = rope.number("factor", context / trained)
        if kind == "yarn":
            return _yarn(rope, frequencies, theta, trained, factor)
        return _longrope(rope, frequencies, int(trained), factor)
    return Rope(frequencies.astype(np.float32))


def rope_of_layers(
    config: ConfigReader, kind: str, head_size: int, *, sliding_theta: float | None = None
) -> Rope:
    """For a family whose kinds of layer differ in RoPE. A flat section is full attention's."""
    section = rope_section(config)
    if section.has("full_attention") or section.has("sliding_attention"):
        section = section.section(kind)
    elif kind == "sliding_attention":
        section = ConfigReader({"rope_theta": sliding_theta or section.values.get("rope_theta")})
    if kind == "sliding_attention":
        section = section.with_defaults(rope_theta=sliding_theta)
    return read_rope(config, head_size, section)


def _kind_key(section: ConfigReader) -> str:
    return "rope_type" if "rope_type" in section.values else "type"


def _yarn(
    rope: ConfigReader,
    frequencies: NDArray[np.float64],
    theta: float,
    trained: float,
    factor: float,
) -> Rope:
    """Fast pairs keep their speed, slow ones slow by `factor`, and those between are blended."""
    pairs = len(frequencies)

    def pair_that_turns(name: str, default: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * rope.number(name, default)), theta)

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    usual = gain(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    blended = frequencies * (1 - slowed + slowed / factor)
    return Rope(blended.astype(np.float32), rope.number("attention_factor", usual))


def _longrope(
    rope: ConfigReader, frequencies: NDArray[np.float64], trained: int, factor: float
) -> Rope:
    short, long = (
        (frequencies / np.array(rope.numbers(name, len(frequencies)))).astype(np.float32)
        for name in ("short_factor", "long_factor")
    )
    gain = rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), trained)))
    return Rope(short, gain, long, trained)
