"""The dense GEMM on Hopper: csrc/dense.cuh."""

import struct

import torch
from torch import Tensor

from mxfp8_kernels import device
from mxfp8_kernels.cuda.library import current_stream, load
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION, Operand, PackedTensor
from mxfp8_kernels.hopper_tiles import HopperTile

_pack = struct.Struct("8P17i4x").pack


def dense_gemm(
    x: Operand,
    weight: PackedTensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    tile: HopperTile,
    gated: bool = False,
    upcoming: Tensor | None = None,
) -> Tensor:
    """x [M, K] @ weight [N, K].T + bias [N], both folded, rounded once to `dtype`.

    If `gated`, the result is [M, N / 2]: silu of its first half times its second. Everything is
    contiguous, M > 0, and N is a multiple of 16. `upcoming` is fetched into L2 on the way out.
    The order of the sum is fixed, so repeats are bit-identical. Safe under CUDA graph capture.

    The weight is read while earlier kernels still run, so whatever wrote it must have finished.
    """
    (values, scales), data = x, weight.data
    assert scales is not None
    m, (n, k), where = values.shape[0], data.shape, values.device
    out = torch.empty((m, n // 2 if gated else n), dtype=dtype, device=where)
    call = _pack(
        values.data_ptr(), scales.data_ptr(), data.data_ptr(), weight.scales.data_ptr(),
        0 if bias is None else bias.data_ptr(), out.data_ptr(),
        0 if upcoming is None else upcoming.data_ptr(), current_stream(where.index),
        0 if upcoming is None else upcoming.nbytes, m, n, k, gated,
        where.index, device.describe(where).multiprocessors, MAX_FAST_ACCUMULATION, *tile,
    )  # fmt: skip
    if error := load(dtype).dense(call):
        raise RuntimeError(f"dense GEMM of {m} x {n} x {k} with {tile}: {error.decode()}")
    return out
