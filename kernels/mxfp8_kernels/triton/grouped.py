"""The grouped GEMM: rows sorted by expert, each run of rows against its expert's weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.formats import Operand, PackedTensor
from mxfp8_kernels.integers import ceil_div, power_of_two_above
from mxfp8_kernels.tables import Tile
from mxfp8_kernels.triton.launch import await_inputs, launch
from mxfp8_kernels.triton.tile import product, tile_options, weight_bytes


@triton.jit
def _grouped_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    gather_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: int,
    K: int,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    EVEN_K: tl.constexpr,
    SPAN: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(N, BLOCK_N)
    row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    await_inputs(HOPPER)

    # Row tiles are numbered expert by expert. Each program finds its own from the ends.
    each = tl.arange(0, PADDED_EXPERTS)
    ends = tl.load(ends_ptr + each, each < EXPERTS, 0)
    starts = tl.load(ends_ptr + each - 1, (each > 0) & (each < EXPERTS), 0)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    nth = row_tile - (tl.cumsum(tiles, 0) - tiles)
    # One reduction carries both the expert and the tile's first row.
    place = (each.to(tl.int64) << 32) | (starts + nth * BLOCK_M).to(tl.int64)
    place = tl.max(tl.where((nth >= 0) & (nth < tiles), place, -1))
    if place < 0:
        return
    expert = place >> 32
    rows = (place - (expert << 32)) + tl.arange(0, BLOCK_M)
    rows_inside = rows < tl.load(ends_ptr + expert)

    sources = rows
    if gather_ptr is not None:
        sources = tl.load(gather_ptr + rows, rows_inside, 0).to(tl.int64)
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    out = product(
        x_ptr, x_scales_ptr, sources, rows_inside,
        w_ptr, w_scales_ptr, expert * N + columns, columns < N,
        K, K, BLOCK_K, SWAP, EVEN_K, SPAN,
    )  # fmt: skip
    inside = rows_inside[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows[:, None] * N + columns[None, :], out, inside)


def grouped_gemm(
    x: Operand,
    weight: PackedTensor,
    ends: Tensor,
    gather: Tensor | None,
    dtype: torch.dtype,
    tile: Tile,
) -> Tensor:
    """out[r] = x[gather[r]] @ weight[e].T for ends[e - 1] <= r < ends[e], rounded to `dtype`.

    weight is [E, N, K]. `ends` (int32 [E]) never falls and stays within the rows, of which there is
    at least one; rows past the last end are left unwritten. Without `gather`, row r reads x[r].
    Repeats are bit-identical. Safe under CUDA graph capture: the grid is the worst case's.
    """
    experts, n, k = weight.data.shape
    rows = x.values.shape[0] if gather is None else gather.shape[0]
    out = torch.empty((rows, n), dtype=dtype, device=x.values.device)
    busy = min(rows, experts)
    row_tiles = busy + (rows - busy) // tile.block_m
    launch(
        _grouped_kernel,
        (row_tiles * ceil_div(n, tile.block_n),),
        *(*x, weight_bytes(weight), weight.scales, ends, gather, out, n, k),
        EXPERTS=experts,
        PADDED_EXPERTS=power_of_two_above(experts),
        **tile_options(tile, k),
    )
    return out
