"""GPUs by name or by their figures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rowmill.backends.cpu.limits import Rates
from rowmill.errors import RefusedError
from rowmill.sizes import parse_size

EXAMPLE = "24GB,1008GB/s,165TFLOP/s"
_ARITHMETIC = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *([gt])(?:fl)?op(?:s|/s|s/s)?", re.IGNORECASE)
_SIZE = re.compile(r"(\d[\d.]* *[mgt]i?b)(/s)?", re.IGNORECASE)


def at_peak(rates: Rates) -> Rates:
    """What no program can exceed."""
    peak = max(rates.peak_ops_per_second, rates.matmul_ops_per_second)
    return Rates(rates.bytes_per_second, peak, peak, peak)


@dataclass(frozen=True)
class Hardware:
    name: str
    memory_bytes: int
    bytes_per_second: float
    ops_per_second: float  # dense, in 16 bits
    precision: str = "bfloat16"  # its default

    @property
    def rates(self) -> Rates:
        return Rates(self.bytes_per_second, *[self.ops_per_second] * 3)


GPUS: Mapping[str, Hardware] = {
    gpu.name: gpu
    for gpu in (
        Hardware("T4", 16 * 10**9, 320e9, 65e12, "float16"),
        Hardware("A40", 48 * 10**9, 696e9, 150e12),
        Hardware("A100", 80 * 10**9, 2039e9, 312e12),
        Hardware("H100", 80 * 10**9, 3350e9, 989e12),
        Hardware("H200", 141 * 10**9, 4800e9, 989e12),
    )
}


def parse_hardware(text: str) -> Hardware:
    """A name in any case, or memory, bandwidth and arithmetic in any order."""
    if gpu := GPUS.get(re.sub(r"^(NVIDIA|TESLA)[ -]|[ -]SXM\d?$", "", text.strip().upper())):
        return gpu
    parts = [part.strip() for part in re.split("[,;]", text[:200])]
    figures: dict[str, float] = {}
    for part in parts:
        if match := _ARITHMETIC.fullmatch(part):
            figures["ops"] = float(match[1]) * (1e12 if match[2] in "tT" else 1e9)
        elif match := _SIZE.fullmatch(part):
            figures["bandwidth" if match[2] else "memory"] = parse_size(match[1])
    if len(parts) != 3 or len(figures) != 3 or not all(figures.values()):
        raise RefusedError(
            f"There is no hardware {text!r:.80}. Name one of {', '.join(GPUS)}, or give a GPU's "
            f"memory, bandwidth and 16-bit arithmetic, as in --hardware {EXAMPLE}"
        )
    return Hardware("your GPU", int(figures["memory"]), figures["bandwidth"], figures["ops"])
