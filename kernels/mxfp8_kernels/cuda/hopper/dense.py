"""Launches the dense GEMM on Hopper, whose kernel is csrc/dense.cuh."""

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Activation, Operand
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.gate import packed_gate
from mxfp8_kernels.cuda.hopper.library import load
from mxfp8_kernels.cuda.loading import address, current_stream
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.tiles.hopper_dense import HopperTile

_pack = abi.DENSE.pack
CUT_MULTIPLE = 64


def _launch(
    x: Operand,
    weight: PackedTensor,
    bias: Tensor | None,
    tile: HopperTile,
    activation: Activation | None,
    out: Tensor,
    rest: Tensor | None = None,
) -> None:
    (values, scales), data = x, weight.data
    w8a16 = scales is None
    m, (n, k), where = values.shape[0], data.shape, values.device
    call = _pack(
        values.data_ptr(), address(scales), data.data_ptr(), weight.scales.data_ptr(),
        address(bias), out.data_ptr(), address(rest), current_stream(where.index),
        packed_gate(activation), m, n, k, 0 if rest is None else out.shape[1],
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
    activation: Activation | None = None,
) -> Tensor:
    """x [M, K] @ weight [N, K].T + bias [N], rounded once to `dtype`.

    In W8A8 both operands are folded: E4M3 with one float32 scale per row, and K a multiple of 16.
    In W8A16, x has type `dtype` and no scales, the weight is MXFP8 in `layouts.Interleaved`, and K
    is a multiple of 64. The bias has type `dtype`. With `activation`, which must fit an
    epilogue, the result is [M, N / 2].

    All tensors are contiguous, M > 0, and N is a multiple of 16. A tile fixes the order of
    accumulation, so repeats are bit-identical. Safe under CUDA graph capture.

    The kernel uses PDL and reads the weight while earlier kernels still run, so whatever wrote the
    weight must have finished before this call.
    """
    m, n = x.values.shape[0], weight.data.shape[0]
    out = torch.empty((m, n // 2 if activation else n), dtype=dtype, device=x.values.device)
    _launch(x, weight, bias, tile, activation, out)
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
    _launch(x, weight, bias, tile, None, first, rest)
    return first, rest
