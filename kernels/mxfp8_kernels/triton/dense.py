"""The dense GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.formats import Operand, PackedTensor
from mxfp8_kernels.integers import ceil_div
from mxfp8_kernels.tables import Tile
from mxfp8_kernels.triton.launch import await_inputs, launch
from mxfp8_kernels.triton.tile import product, tile_options, weight_bytes

_ADDED_WIDTH = 512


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
    SWAP: tl.constexpr,
    EVEN_K: tl.constexpr,
    SPAN: tl.constexpr,
    SPLIT: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    # Walk down bands of 8 row tiles, so that programs running together share operands in L2.
    per_band = 8 * tl.cdiv(N, BLOCK_N)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band * 8, 8)
    rows = (band * 8 + within % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (within // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    length = K
    if SPLIT is not None:  # each program sums that many columns, into a result of their own
        start = tl.program_id(1) * SPLIT
        length = tl.multiple_of(tl.minimum(K - start, SPLIT), 32)
        x_ptr, w_ptr = x_ptr + start, w_ptr + start
        out_ptr += tl.program_id(1).to(tl.int64) * M * N
    await_inputs(HOPPER)
    out = product(
        x_ptr, x_scales_ptr, rows, rows < M,
        w_ptr, w_scales_ptr, columns, columns < N,
        K, length, BLOCK_K, SWAP, EVEN_K, SPAN,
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
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    await_inputs(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for split in tl.static_range(SPLITS):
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
    split: bool = False,
) -> Tensor:
    """x [M, K] @ weight [N, K].T + bias [N], rounded once to `dtype`.

    Everything is contiguous, M > 0, and N is free. With `split`, which is for a folded K of several
    spans, those run side by side and a second kernel adds them. The order of the sum is fixed, so
    repeats are bit-identical. Safe under CUDA graph capture.
    """
    m, (n, k), where = x.values.shape[0], weight.data.shape, x.values.device
    out = torch.empty((m, n), dtype=dtype, device=where)
    tiles, options = ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n), tile_options(tile, k)
    operands = *x, weight_bytes(weight), weight.scales
    if not split:
        launch(_dense_kernel, (tiles,), *operands, bias, out, m, n, k, SPLIT=None, **options)
        return out
    span, options["SPAN"] = options["SPAN"], None
    parts = torch.empty((ceil_div(k, span), m, n), dtype=torch.float32, device=where)
    launch(
        _dense_kernel, (tiles, len(parts)), *operands, None, parts, m, n, k, SPLIT=span, **options
    )
    grid = m, ceil_div(n, _ADDED_WIDTH)
    launch(_add_splits_kernel, grid, parts, bias, out, m, n, SPLITS=len(parts), WIDTH=_ADDED_WIDTH)
    return out
