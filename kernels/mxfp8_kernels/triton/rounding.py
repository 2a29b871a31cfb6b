"""Rounds a matrix as a served layer would, in one launch, for a trainer that does so every pass."""

import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.formats import BLOCK
from mxfp8_kernels.triton.launch import launch, pdl_wait
from mxfp8_kernels.triton.numerics import (
    encode_e4m3,
    inverse_scale,
    magnitude_bits,
    round_to_e4m3,
    scale_byte,
    scale_value,
)


@triton.jit
def _round_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    K: tl.constexpr,
    BY_BLOCKS: tl.constexpr,
    BY_ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One row per program. With BY_ROWS the row is read twice, the second time from the cache."""
    pdl_wait(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCKS)[:, None] * 32 + tl.arange(0, 32)[None, :]
    if BY_ROWS:
        amax = tl.zeros((BLOCKS,), tl.int32)
        for start in range(0, K, BLOCKS * 32):
            x = tl.load(x_ptr + row * K + start + columns, start + columns < K, 0.0)
            largest = tl.max(magnitude_bits(x.to(tl.float32)), 1)
            if BY_BLOCKS:  # rounding is monotonic, so a block's largest value stays its largest
                value = largest.to(tl.float32, bitcast=True)
                largest = magnitude_bits(round_to_e4m3(value, scale_byte(largest, True), HOPPER))
            amax = tl.maximum(amax, largest)
        byte = scale_byte(tl.max(amax), True)
    if scales_ptr is not None:
        tl.store(scales_ptr + row, scale_value(byte))
    for start in range(0, K, BLOCKS * 32):
        at, inside = row * K + start + columns, start + columns < K
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        if BY_BLOCKS:
            x = round_to_e4m3(x, scale_byte(tl.max(magnitude_bits(x), 1), True)[:, None], HOPPER)
        if scales_ptr is not None:
            tl.store(out_ptr + at, encode_e4m3(x * inverse_scale(byte), HOPPER), inside)
        elif BY_ROWS:
            tl.store(out_ptr + at, round_to_e4m3(x, byte, HOPPER), inside)
        else:
            tl.store(out_ptr + at, x, inside)


def round_into(
    x: Tensor, out: Tensor, scales: Tensor | None, by_blocks: bool, by_rows: bool
) -> None:
    """Rounds x [..., K] to E4M3 under a scale per block, then under a scale per row, or either.

    Without `scales`, `out` receives the values. With them, it receives E4M3 bytes. All tensors are
    contiguous and not empty.
    """
    k = x.shape[-1]
    launch(
        _round_kernel,
        (x.numel() // k,),
        *(x, out, scales),
        K=k,
        BY_BLOCKS=by_blocks,
        BY_ROWS=by_rows,
        BLOCKS=512 // BLOCK,
        num_warps=1,
    )
