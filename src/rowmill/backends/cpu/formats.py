"""Which format each kind of matrix and the cache get, from the precision and the processor."""

from dataclasses import dataclass

from rowmill.backends.cpu import kernels
from rowmill.backends.cpu.packing import FLOAT32, ROTATION, W8A16, W16A16, Format
from rowmill.backends.protocol import Network


@dataclass(frozen=True)
class Formats:
    layers: Format
    head: Format  # and the tables of tokens, which it may share

    @property
    def name(self) -> str:
        """Two precisions or processors with the same name can share a packed file."""
        layout = f"-{self.layers.run}-{self.layers.offset}" if self.layers.rotated else ""
        return self.layers.name + layout


def fastest_format(precision: str) -> Format:
    """8-bit activations gain only where the processor has an instruction for them."""
    if precision == "float32":
        return FLOAT32
    if precision != "w8a16" and kernels.available():
        run, offset = kernels.extension().byte_layout(kernels.instruction_set())
        if run:
            return Format("w8a8", 1, run, offset)
    return W8A16


def formats_of(network: Network, precision: str) -> Formats:
    fastest = fastest_format(precision)
    if fastest != FLOAT32 and not network.shape.causal:
        # An encoder never decodes, so arithmetic bounds it, and 16-bit weights cost it no speed.
        return Formats(W16A16, W8A16)
    return Formats(fastest, fastest)


def cache_format(head_size: int, layers: Format) -> str:
    """The narrowest that a layer may have. Its weights can still rule out 8 bits."""
    if layers == FLOAT32:
        return "float32"
    return "int8" if layers.rotated and head_size % ROTATION == 0 else "int16"
