"""Launches the dense GEMM on Hopper, whose kernel is csrc/dense.cuh."""

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Operand
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.library import load
from mxfp8_kernels.cuda.loading import current_stream
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.tiles.hopper_dense import HopperTile

_pack = abi.DENSE.pack
CUT_MULTIPLE = 64


def _launch(
    x: Operand,
    weight: PackedTensor,
    bias: Tensor | None,
    tile: HopperTile,
    gated: bool,
    out: Tensor,
    rest: Tensor | None = None,
) -> None:
    (values, scales), data = x, weight.data
    w8a16 = scales is None
    m, (n, k), where = values.shape[0], data.shape, values.device
    call = _pack(
        values.data_ptr(), 0 if scales is None else scales.data_ptr(),
        data.data_ptr(), weight.scales.data_ptr(),
        0 if bias is None else bias.data_ptr(), out.data_ptr(),
        0 if rest is None else rest.data_ptr(), current_stream(where.index),
        m, n, k, gated, 0 if rest is None else out.shape[1],
        where.index, device.describe(where).sm_count,
        k if w8a16 else MAX_FAST_ACCUMULATION, *tile,
    )  # fmt: skip
    if error := load(out.dtype, w8a16).dense(call):
        raise RuntimeError(f"dense GEMM of {m} x {n} x {k} with {tile}: {error.decode()}")


def dense_gemm(
    x: Operand,
    weight: PackedTensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tile: HopperTile,
    gated: bool = False,
) -> Tensor:
    """x [M, K] @ weight [N, K].T + bias [N], rounded once to `dtype`.

    In W8A8 both operands are folded: E4M3 with one float32 scale per row, and K a multiple of 16.
    In W8A16, x has type `dtype` and no scales, the weight is MXFP8 in `layouts.Interleaved`, and K
    is a multiple of 64. The bias has type `dtype`. If `gated`, the result is [M, N / 2]: silu of
    the first half of the columns times the second half.

    All tensors are contiguous, M > 0, and N is a multiple of 16. A tile fixes the order of
    accumulation, so repeats are bit-identical. Safe under CUDA graph capture.

    The kernel uses PDL and reads the weight while earlier kernels still run, so whatever wrote the
    weight must have finished before this call.
    """
    m, n = x.values.shape[0], weight.data.shape[0]
    out = torch.empty((m, n // 2 if gated else n), dtype=dtype, device=x.values.device)
    _launch(x, weight, bias, tile, gated, out)
    return out


def dense_gemm_split_output(
    x: Operand,
    weight: PackedTensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tile: HopperTile,
    cut: int,
) -> tuple[Tensor, Tensor]:
    """`dense_gemm` with two contiguous results: the first `cut` columns, and the rest.

    `cut` is a multiple of CUT_MULTIPLE, above 0 and below N.
    """
    m, n, where = x.values.shape[0], weight.data.shape[0], x.values.device
    first = torch.empty((m, cut), dtype=dtype, device=where)
    rest = torch.empty((m, n - cut), dtype=dtype, device=where)
    _launch(x, weight, bias, tile, False, first, rest)
    return first, rest
