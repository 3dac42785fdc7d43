"""Matrix products that cuBLAS lacks: with int8 weights, or each row's own expert or adapter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowmill.backends.torch.layout import power_of_two
from rowmill.backends.torch.parameters import DeviceMatrix, LoraWeights, StackedMatrices

_ADAPTER_ROWS = 16  # few, since a tile is multiplied once for each adapter among its rows


@triton.jit
def _tile_product(
    x_rows, live_rows, w_rows, live_columns,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[ROWS, COLUMNS] in float32, from pointers to the starts of rows of x and of the weights."""
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, INPUTS, DEPTH):
        inner = done + tl.arange(0, DEPTH)
        inside = inner < INPUTS
        x = tl.load(
            x_rows[:, None] + inner[None, :], mask=live_rows[:, None] & inside[None, :], other=0
        )
        w = tl.load(
            w_rows[None, :] + inner[:, None], mask=live_columns[None, :] & inside[:, None], other=0
        )
        total = tl.dot(x, w.to(x.dtype), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["count"])
def _int8_product(
    x, weights, scales, bias, out, count, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, inside = rows < count, columns < OUTPUTS
    x_rows, w_rows = x + rows * INPUTS, weights + columns * INPUTS
    y = _tile_product(x_rows, live, w_rows, inside, INPUTS, ROWS, COLUMNS, DEPTH)
    y *= tl.load(scales + columns, mask=inside, other=0.0).to(tl.float32)[None, :]
    if bias is not None:
        y += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)[None, :]
    at = rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(out + at, y.to(out.dtype.element_ty), mask=live[:, None] & inside[None, :])


def int8_product(x: Tensor, matrix: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    """For few rows, where reading the weights is the cost: narrow tiles, so that there are many."""
    outputs, inputs = matrix.values.shape
    out = x.new_empty(len(x), outputs, dtype=dtype)
    rows = 16 if len(x) <= 16 else 64
    columns, depth = 32, 256 // x.itemsize
    _int8_product[-(-len(x) // rows), -(-outputs // columns)](
        x, matrix.values, matrix.scales, matrix.bias, out, len(x),
        outputs, inputs, rows, columns, depth, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit
def _grouped_product(
    x, weights, scales, bias, out, bounds,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Tiles are numbered through the experts in turn. Those past the last have no work."""
    tile, lanes = tl.program_id(0), tl.arange(0, LANES)
    starts = tl.load(bounds + lanes, mask=lanes < EXPERTS, other=0)
    stops = tl.load(bounds + lanes + 1, mask=lanes < EXPERTS, other=0)
    tiles = (stops - starts + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS
    rows = first + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, inside = rows < tl.load(bounds + expert + 1), columns < OUTPUTS
    own = expert * OUTPUTS + columns
    x_rows, w_rows = x + rows * INPUTS, weights + own * INPUTS
    y = _tile_product(x_rows, live, w_rows, inside, INPUTS, ROWS, COLUMNS, DEPTH)
    if scales is not None:
        y *= tl.load(scales + own, mask=inside, other=0.0).to(tl.float32)[None, :]
    if bias is not None:
        y += tl.load(bias + own, mask=inside, other=0.0).to(tl.float32)[None, :]
    at = rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(out + at, y.to(out.dtype.element_ty), mask=live[:, None] & inside[None, :])


def grouped(x: Tensor, stack: StackedMatrices, bounds: Tensor, dtype: torch.dtype) -> Tensor:
    """The grid has room for any routing, so the host never reads `bounds`, which is int64."""
    experts, outputs, inputs = stack.values.shape
    out = x.new_empty(len(x), outputs, dtype=dtype)
    rows, columns = (16, 64) if len(x) <= 16 * experts else (64, 128)
    # Each expert that has rows may end in a tile that is not full.
    tiles = len(x) // rows + min(experts, len(x))
    _grouped_product[tiles, -(-outputs // columns)](
        x, stack.values, stack.scales, stack.bias, out, bounds,
        experts, power_of_two(experts), outputs, inputs, rows, columns, 128 // x.itemsize,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _adapter_product(
    x, weights, adapters, out, count, ADAPTER_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Programs for different adapters share a tile, and touch only their own rows of it."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    adapter = tl.program_id(2)
    live = tl.load(adapters + rows, mask=rows < count, other=0) == adapter + 1
    if tl.max(live.to(tl.int32), 0) == 0:
        return
    inside = columns < OUTPUTS
    w_rows = weights + adapter.to(tl.int64) * ADAPTER_STRIDE + columns * ROW_STRIDE
    y = _tile_product(x + rows * INPUTS, live, w_rows, inside, INPUTS, ROWS, COLUMNS, DEPTH)
    at = rows[:, None] * OUTPUTS + columns[None, :]
    own = live[:, None] & inside[None, :]
    if ADD:
        y += tl.load(out + at, mask=own, other=0.0).to(tl.float32)
    tl.store(out + at, y.to(out.dtype.element_ty), mask=own)


def adapt(x: Tensor, terms: LoraWeights, adapters: Tensor, y: Tensor) -> None:
    narrow = x.new_empty(len(x), terms.down.shape[1])
    _by_adapter(x, terms.down, adapters, narrow, columns=16, add=False)
    _by_adapter(narrow, terms.up.transpose(0, 1), adapters, y, columns=128, add=True)


def _by_adapter(
    x: Tensor, weights: Tensor, adapters: Tensor, out: Tensor, *, columns: int, add: bool
) -> None:
    count, outputs, inputs = weights.shape
    depth = min(power_of_two(inputs), 256, 2**14 // (columns * x.itemsize))
    _adapter_product[-(-len(x) // _ADAPTER_ROWS), -(-outputs // columns), count](
        x, weights, adapters, out, len(x), weights.stride(0), weights.stride(1),
        outputs, inputs, add, _ADAPTER_ROWS, columns, depth,
    )  # fmt: skip
