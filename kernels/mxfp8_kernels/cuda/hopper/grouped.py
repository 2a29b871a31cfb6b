"""Launches the grouped (MoE) GEMM on Hopper, whose kernel is csrc/grouped.cuh."""

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Operand, Projection, Routing
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.gate import packed_gate
from mxfp8_kernels.cuda.hopper.grouped_library import load
from mxfp8_kernels.cuda.loading import address, current_stream
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.tiles.hopper_grouped import GroupedTile

_pack = abi.GROUPED.pack


def grouped_gemm(
    x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype, tile: GroupedTile
) -> Tensor:
    """Each routed row of x @ its expert's weight [N, K].T + its bias, rounded once to `dtype`.

    In W8A8 both operands are folded: E4M3 with one float32 scale per row, and K a multiple of 16.
    In W8A16, x has type `dtype` and no scales, the weight is MXFP8 in `layouts.Interleaved`, and K
    is a multiple of 64.

    All tensors are contiguous, N is a multiple of 16, and the result has from 1 to 2^25 rows. Rows
    that are routed to no expert are left unwritten. The order of accumulation does not depend on
    the tile, and repeats are bit-identical. Safe under CUDA graph capture, because each CTA derives
    its tiles from the routing on the device.

    The kernel uses PDL and reads the weight while earlier kernels still run, so whatever wrote the
    weight must have finished before this call.
    """
    (values, scales), (weight, bias, place, activation), ids = x, projection, routing.ids
    routes, gather = (routing.ends, routing.tokens) if ids is None else (ids, None)
    assert routes is not None
    w8a16 = scales is None
    (experts, n, k), where, first = weight.data.shape, values.device, place == "first"
    rows, width = projection.result_shape(values, routing)
    masked_rows = routing.capacity if place == "second" else 0
    shape = (experts, masked_rows, width) if masked_rows else (rows, width)
    out = torch.empty(shape, dtype=dtype, device=where)
    call = _pack(
        values.data_ptr(), address(scales), weight.data.data_ptr(), weight.scales.data_ptr(),
        address(bias), out.data_ptr(), routes.data_ptr(), address(gather if first else None),
        current_stream(where.index), packed_gate(activation),
        rows, experts, n, k, 0 if ids is None else ids.element_size(),
        ids.shape[1] if first and ids is not None else 1,
        place == "second" or routing.capacity > 0, masked_rows,
        where.index, device.describe(where).sm_count,
        k if w8a16 else MAX_FAST_ACCUMULATION, *tile,
    )  # fmt: skip
    if error := load(dtype, w8a16)(call):
        raise RuntimeError(
            f"grouped GEMM of {rows} x {experts} x {n} x {k} with {tile}: {error.decode()}"
        )
    return out
