"""The Triton grouped GEMM, which multiplies each expert's rows by that expert's weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.core.operands import Operand, Projection, Routing
from mxfp8_kernels.tiles.tables import Tile
from mxfp8_kernels.triton.activations import activate
from mxfp8_kernels.triton.launch import launch, pdl_wait
from mxfp8_kernels.triton.tile import band_of_scales, gemm, tile_options, weight_items


@triton.jit
def find_tile(
    ends_ptr: tl.tensor,
    row_tile: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The expert and first row of a tile of rows. Tiles are numbered expert by expert.

    The expert is -1 if `row_tile` is past the last tile.
    """
    each = tl.arange(0, PADDED_EXPERTS)
    ends = tl.load(ends_ptr + each, each < EXPERTS, 0)
    starts = tl.load(ends_ptr + each - 1, (each > 0) & (each < EXPERTS), 0)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    nth = row_tile - (tl.cumsum(tiles, 0) - tiles)
    # The expert and the row are packed into one int64, so that one reduction finds both.
    place = (each.to(tl.int64) << 32) | (starts + nth * BLOCK_M).to(tl.int64)
    place = tl.max(tl.where((nth >= 0) & (nth < tiles), place, -1))
    return place >> 32, place - (place >> 32 << 32)


@triton.jit
def _grouped_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    gather_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: int,
    K: int,
    REPEAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    EVEN_K: tl.constexpr,
    SPAN: tl.constexpr,
    ENCODING: tl.constexpr,
    SWIZZLED_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(N, BLOCK_N)
    row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    pdl_wait(HOPPER)
    if ids_ptr is None:
        expert, first = find_tile(ends_ptr, row_tile, EXPERTS, PADDED_EXPERTS, BLOCK_M)
    else:
        expert, first = tl.load(ids_ptr + row_tile).to(tl.int64), row_tile.to(tl.int64)
    if (expert < 0) | (expert >= EXPERTS):
        return
    rows = first + tl.arange(0, BLOCK_M)
    if ids_ptr is None:
        rows_inside = rows < tl.load(ends_ptr + expert)
    else:
        rows_inside = rows == first
    if gather_ptr is None:
        sources = rows // REPEAT
    else:
        sources = tl.load(gather_ptr + rows, rows_inside, 0).to(tl.int64)

    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = columns
    if ACTIVATION is not None:  # alternate 8 gate rows with their up rows, so a thread gets both
        w_rows = columns // 16 * 8 + columns % 8 + columns // 8 % 2 * (N // 2)
        tl.static_assert(SWIZZLED_K is None)
    w_scales_ptr = band_of_scales(w_scales_ptr, expert, column_tile, N, SWIZZLED_K)
    out = gemm(
        x_ptr, x_scales_ptr, sources, rows_inside,
        w_ptr, w_scales_ptr, expert * N + w_rows, columns < N,
        K, 0, None, BLOCK_K, SWAP_AB, EVEN_K, SPAN, ENCODING, SWIZZLED_K,
    )  # fmt: skip
    if bias_ptr is not None:
        out += tl.load(bias_ptr + expert * N + w_rows, columns < N, 0.0)[None, :]
    width = N
    if ACTIVATION is not None:
        gate, up = out.reshape(BLOCK_M, BLOCK_N // 16, 2, 8).permute(0, 1, 3, 2).split()
        out = activate(gate, up, ACTIVATION).reshape(BLOCK_M, BLOCK_N // 2)
        columns = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        width = tl.multiple_of(N // 2, 8)
    inside = rows_inside[:, None] & (columns < width)[None, :]
    tl.store(out_ptr + rows[:, None] * width + columns[None, :], out, inside)


def most_tiles(rows: int, experts: int, height: int) -> int:
    """The most tiles of `height` rows that any routing of `rows` rows can need."""
    busy = min(rows, experts)
    return busy + (rows - busy) // height


def grouped_gemm(
    x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype, tile: Tile
) -> Tensor:
    """Each row times its expert's weight [N, K], plus its bias, rounded once to `dtype`.

    All tensors are contiguous and there is at least one row. Rows without an expert are left
    unwritten. With an activation, N is a multiple of 16. Repeats are bit-identical. Safe under CUDA
    graph capture, because the grid is sized for the worst routing.
    """
    weight, ids, first = projection.weight, routing.ids, projection.place == "first"
    experts, n, k = weight.shape
    out = torch.empty(
        projection.result_shape(x.values, routing), dtype=dtype, device=x.values.device
    )
    rows = len(out)
    row_tiles = most_tiles(rows, experts, tile.block_m) if ids is None else rows
    launch(
        _grouped_kernel,
        (row_tiles * ceil_div(n, tile.block_n),),
        *(*x, weight_items(weight), weight.scales, projection.bias),
        *(routing.ends, ids, routing.tokens if first else None, out, n, k),
        REPEAT=ids.shape[1] if first and ids is not None else 1,
        ACTIVATION=projection.activation,
        EXPERTS=experts,
        PADDED_EXPERTS=power_of_two_above(experts),
        **tile_options(tile, weight),
    )
    return out
