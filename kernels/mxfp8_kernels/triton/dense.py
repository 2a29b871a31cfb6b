"""The Triton dense GEMM, with optional split-K."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.operands import Operand
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.tiles.tables import Tile
from mxfp8_kernels.triton.launch import launch, pdl_wait
from mxfp8_kernels.triton.tile import band_of_scales, gemm, tile_options, weight_items

_REDUCTION_WIDTH = 512


@triton.jit(do_not_specialize=["M"])
def _dense_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    N: int,
    K: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    EVEN_K: tl.constexpr,
    SPAN: tl.constexpr,
    ENCODING: tl.constexpr,
    SWIZZLED_K: tl.constexpr,
    SPLIT: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    # Walk down bands of 8 row tiles, so that programs running together share operands in L2.
    per_band = 8 * tl.cdiv(N, BLOCK_N)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band * 8, 8)
    rows = (band * 8 + within % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (within // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_scales_ptr = band_of_scales(w_scales_ptr, 0, within // height, N, SWIZZLED_K)
    start = 0
    if SPLIT is not None:  # split-K: each part of K writes a partial result of its own
        start = tl.program_id(1) * SPLIT
        out_ptr += tl.program_id(1).to(tl.int64) * M * N
    pdl_wait(HOPPER)
    out = gemm(
        x_ptr, x_scales_ptr, rows, rows < M,
        w_ptr, w_scales_ptr, columns, columns < N,
        K, start, SPLIT, BLOCK_K, SWAP_AB, EVEN_K, SPAN, ENCODING, SWIZZLED_K,
    )  # fmt: skip
    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)[None, :]
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows[:, None] * N + columns[None, :], out, inside)


@triton.jit(do_not_specialize=["M"])
def _add_splits_kernel(
    parts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: int,
    N: int,
    SPLIT_K: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for split in tl.static_range(SPLIT_K):
        total += tl.load(parts_ptr + (split * M + row) * N + columns, columns < N, 0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)
    tl.store(out_ptr + row * N + columns, total, columns < N)


def dense_gemm(
    x: Operand,
    weight: PackedTensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tile: Tile,
    split: int | None = None,
) -> Tensor:
    """x [M, K] @ weight [N, K].T + bias [N], rounded once to `dtype`.

    All tensors are contiguous and M > 0. N needs no alignment. With `split`, each run of that many
    columns of K gets its own programs (split-K), and a second kernel adds the partial results. The
    order of accumulation is fixed, so repeats are bit-identical. Safe under CUDA graph capture.
    """
    m, (n, k), where = x.values.shape[0], weight.shape, x.values.device
    out = torch.empty((m, n), dtype=dtype, device=where)
    tiles, options = (
        ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n),
        tile_options(tile, weight),
    )
    operands = *x, weight_items(weight), weight.scales
    if split is None:
        launch(_dense_kernel, (tiles,), *operands, bias, out, m, n, k, SPLIT=None, **options)
        return out
    options["SPAN"] = None
    parts = torch.empty((ceil_div(k, split), m, n), dtype=torch.float32, device=where)
    launch(
        _dense_kernel, (tiles, len(parts)), *operands, None, parts, m, n, k, SPLIT=split, **options
    )
    grid = m, ceil_div(n, _REDUCTION_WIDTH)
    launch(
        _add_splits_kernel, grid, parts, bias, out, m, n, SPLIT_K=len(parts), WIDTH=_REDUCTION_WIDTH
    )
    return out
