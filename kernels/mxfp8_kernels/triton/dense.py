"""The dense GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.formats import Operand, PackedTensor
from mxfp8_kernels.tables import Tile
from mxfp8_kernels.triton.launch import await_inputs, ceil_div, launch
from mxfp8_kernels.triton.tile import product, tile_options, weight_bytes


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
    HOPPER: tl.constexpr,
) -> None:
    # Walk down bands of 8 row tiles, so that programs running together share operands in L2.
    per_band = 8 * tl.cdiv(N, BLOCK_N)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band * 8, 8)
    rows = (band * 8 + within % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (within // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    await_inputs(HOPPER)
    out = product(
        x_ptr, x_scales_ptr, rows, rows < M,
        w_ptr, w_scales_ptr, columns, columns < N,
        K, BLOCK_K, SWAP, EVEN_K, SPAN,
    )  # fmt: skip
    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)[None, :]
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows[:, None] * N + columns[None, :], out, inside)


def dense_gemm(
    x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype, tile: Tile
) -> Tensor:
    """x [M, K] @ weight [N, K].T + bias [N], rounded once to `dtype`.

    Everything is contiguous, M > 0, and N is free. The order of the sum is fixed, so repeats are
    bit-identical. Safe under CUDA graph capture.
    """
    m, (n, k) = x.values.shape[0], weight.data.shape
    out = torch.empty((m, n), dtype=dtype, device=x.values.device)
    launch(
        _dense_kernel,
        (ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n),),
        *(*x, weight_bytes(weight), weight.scales, bias, out, m, n, k),
        **tile_options(tile, k),
    )
    return out
