"""Which matrices are kept in blocks of under 8 bits, and in which layouts.

At `stored` and at `int4`, a matrix that a GGUF file has in such blocks keeps them. The others are
packed as int8 at `stored`, and quantised at `int4`.
"""

from collections.abc import Iterable, Mapping

from rowmill.backends.cpu.panels import LAYOUTS, WIDEST, Panels, RowBand
from rowmill.backends.cpu.program import Attend, Dispatch, Embed, Multiply, Program, Tensor
from rowmill.backends.protocol import Network
from rowmill.backends.stored import StoredRows, stored_rows
from rowmill.backends.weights import Linear, Table, Weight

BLOCK_PRECISIONS = ("int4", "stored")
_FOUR, _FIVE, _SIX = "Q4_K", "Q5_K", "Q6_K"
# A part with this many times fewer outputs than inputs gets six bits: a recurrent layer's rates.
_SMALL_PART = 16


def is_narrow(kind: str) -> bool:
    """Whether a ggml type is kept. Q8_0 alone runs faster as int8, and as accurately."""
    return kind in LAYOUTS and kind != WIDEST


def choose_panels(network: Network, precision: str, source: object) -> dict[Weight, Panels]:
    """`source` may be a StoredSource. Routers and tables of positions are never narrowed."""
    if precision not in BLOCK_PRECISIONS:
        return {}
    chosen: dict[Weight, Panels] = {}
    for weight, bands in _int4_bands(network).items():
        runs = stored_rows(source, weight) or ()
        if any(is_narrow(run.type) for run in runs):
            bands = [_kept(run) for run in runs]
        elif precision != "int4":
            continue
        if isinstance(weight, Table):
            chosen[weight] = Panels(tuple(bands), weight.width)
        else:
            chosen[weight] = Panels(tuple(bands), weight.inputs, weight.gated)
    return chosen


def described(precision: str, chosen: Mapping[Weight, Panels]) -> str:
    """Such as "int4", or "Q4_K and Q6_K as stored"."""
    kept = sorted({band.layout for own in chosen.values() for band in own.bands if band.kept})
    listed = " and ".join(filter(None, (", ".join(kept[:-1]), *kept[-1:])))
    return ", ".join(["int4"] * (precision == "int4") + [f"{listed} as stored"] * bool(kept))


def _kept(run: StoredRows) -> RowBand:
    return (
        RowBand(run.rows, run.type, kept=True) if run.type in LAYOUTS else RowBand(run.rows, WIDEST)
    )


def _int4_bands(network: Network) -> dict[Linear | Table, list[RowBand]]:
    """Six bits for the head and for attention's values, five for an MLP's way down, else four."""
    bands: dict[Linear | Table, list[RowBand]] = {}
    makers: dict[Tensor, Linear] = {}
    for op in Program(network).operations:
        if isinstance(op, Embed):
            bands[op.tokens] = [RowBand(op.tokens.rows, _FOUR)]
        elif isinstance(op, Multiply):
            down = op.x in makers and makers[op.x].activation != "none"
            bands[op.weight] = list(_by_part(op.weight, _FIVE if down else _FOUR))
            makers[op.out] = op.weight
        elif isinstance(op, Attend) and not op.attention.borrowed and op.x in makers:
            own, qkv = op.attention, makers[op.x]
            # Keys that several heads share cost little to widen too.
            wide = own.kv_heads * own.head_size * (1 + (own.kv_heads < own.heads))
            bands[qkv] = [RowBand(qkv.outputs - wide, _FOUR), RowBand(wide, _SIX)]
        elif isinstance(op, Dispatch):
            for expert in op.experts.experts:
                bands[expert.up] = [RowBand(expert.up.outputs, _FOUR)]
                bands[expert.down] = [RowBand(expert.down.outputs, _FIVE)]
    if network.head:
        bands[network.head] = [RowBand(network.head.outputs, _SIX)]
    return bands


def _by_part(weight: Linear, layout: str) -> Iterable[RowBand]:
    for part in weight.parts:
        yield RowBand(part.outputs, _SIX if part.outputs * _SMALL_PART <= weight.inputs else layout)
