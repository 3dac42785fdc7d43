"""A matrix in the `blocks` format, which csrc/blocks.h describes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from rowmill.backends.cpu import kernels
from rowmill.backends.cpu.balance import Conditioning
from rowmill.backends.cpu.packing import COLUMNS, Bytes, Rows
from rowmill.backends.stored import StoredRows

GROUP = 256  # inputs
_PANEL, _UNIT = 16, 32  # outputs, and inputs
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class BlockLayout:
    bits: int  # of a code
    header_bytes: int  # of a panel's group

    def panel_bytes(self, inputs: int) -> int:
        codes = -(-inputs // _UNIT) * _UNIT * _PANEL * self.bits // 8
        return -(-inputs // GROUP) * self.header_bytes + codes


# By the ggml type that each holds without loss, in the order of csrc/blocks.h.
LAYOUTS = {
    "Q2_K": BlockLayout(2, 576),
    "Q3_K": BlockLayout(3, 320),
    "Q4_0": BlockLayout(4, 256),
    "Q4_1": BlockLayout(4, 512),
    "Q4_K": BlockLayout(4, 320),
    "Q5_0": BlockLayout(5, 256),
    "Q5_1": BlockLayout(5, 512),
    "Q5_K": BlockLayout(5, 320),
    "Q6_K": BlockLayout(6, 320),
    "Q8_0": BlockLayout(8, 256),
    "IQ4_NL": BlockLayout(4, 256),
    "IQ4_XS": BlockLayout(4, 192),
    "MXFP4": BlockLayout(4, 128),
}
WIDEST = "Q8_0"
_form = attrgetter("layout", "kept")  # of a band or a panel: those of one form are packed alike
_INDEX = {name: index for index, name in enumerate(LAYOUTS)}


@dataclass(frozen=True)
class RowBand:
    """Neighbouring rows of a matrix that are packed alike."""

    rows: int
    layout: str
    kept: bool = False  # the checkpoint has them in this type. Otherwise they are quantised.


@dataclass(frozen=True)
class Panels:
    bands: tuple[RowBand, ...]
    inputs: int
    paired: bool = False  # a block has a panel from each half of the matrix, for a gated one

    @property
    def outputs(self) -> int:
        return sum(band.rows for band in self.bands)

    @property
    def keeps(self) -> bool:
        return any(band.kept for band in self.bands)

    @property
    def size(self) -> int:
        return _arranged(self).size

    @property
    def table(self) -> NDArray[np.int64]:
        """Each panel's offset and layout."""
        return _arranged(self).table

    def pack(
        self, rows: Rows, stored: tuple[StoredRows, ...], conditioning: Conditioning
    ) -> Iterator[Bytes]:
        """A few blocks at a time. Kept rows must have `stored`'s scale as their balance."""
        arranged, halves = _arranged(self), 1 + self.paired
        offsets = [*arranged.table[:, 0].tolist(), arranged.size]
        stride = 2 * max(1, _VALUES_AT_ONCE // (COLUMNS * self.inputs))
        for first in range(0, len(arranged.panels), stride):
            last = min(first + stride, len(arranged.panels))
            out = np.zeros(offsets[last] - offsets[first], np.uint8)
            for half in range(halves):
                indices = range(first + half, last, halves)
                for _, alike in groupby(indices, lambda index: _form(arranged.panels[index])):
                    run = list(alike)
                    places = [offsets[index] - offsets[first] for index in run]
                    panels = [arranged.panels[index] for index in run]
                    self._fill(panels, rows, stored, conditioning, out, places)
            yield out

    def _fill(
        self,
        panels: list["_Panel"],
        rows: Rows,
        stored: tuple[StoredRows, ...],
        conditioning: Conditioning,
        out: Bytes,
        places: list[int],
    ) -> None:
        """Pack neighbouring panels of one form, each at its place in `out`."""
        start, stop = panels[0].start, panels[-1].stop
        extension, index = kernels.extension(), _INDEX[panels[0].layout]
        if start == stop:
            return
        if not panels[0].kept:
            values = np.ascontiguousarray(rows(start, stop))
            centre, balance = conditioning.centre, conditioning.balance
            isa = kernels.instruction_set()
            extension.quantise(isa, index, values, centre, balance, out, places)
        elif not extension.transcode(index, _read(stored, start, stop), self.inputs, out, places):
            rows(start, stop)  # a checkpoint refuses what is not finite, and names the tensor


@dataclass(frozen=True)
class _Panel:
    start: int  # its rows. One that only completes the last block has none.
    stop: int
    layout: str
    kept: bool  # as in a RowBand


@dataclass(frozen=True)
class _Arranged:
    panels: list[_Panel]
    table: NDArray[np.int64]
    size: int


@cache  # layers and experts are alike
def _arranged(matrix: Panels) -> _Arranged:
    """A panel whose rows differ in type is rounded to the widest."""
    halves = 1 + matrix.paired
    height, stops = matrix.outputs // halves, list(accumulate(b.rows for b in matrix.bands))
    panels: list[_Panel] = []
    for index in range(2 * -(-matrix.outputs // COLUMNS)):
        place, half = divmod(index, halves)
        start, stop = (half * height + min(at * _PANEL, height) for at in (place, place + 1))
        forms = {
            _form(band)
            for band, end in zip(matrix.bands, stops, strict=True)
            if start < end and end - band.rows < stop
        } or {_form(panels[-1])}
        layout, kept = forms.pop() if len(forms) == 1 else (WIDEST, False)
        panels.append(_Panel(start, stop, layout, kept))
    names = [panel.layout for panel in panels]
    offsets = [0, *accumulate(LAYOUTS[name].panel_bytes(matrix.inputs) for name in names)]
    table = np.array([offsets[:-1], [_INDEX[name] for name in names]], np.int64).T.copy()
    return _Arranged(panels, table, offsets[-1])


def _read(stored: tuple[StoredRows, ...], start: int, stop: int) -> Bytes:
    pieces = []
    for run in stored:
        if (low := max(start, 0)) < (high := min(stop, run.rows)):
            pieces.append(run.read(low, high))
        start, stop = start - run.rows, stop - run.rows
    return np.concatenate(pieces)
