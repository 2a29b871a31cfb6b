"""One output tile of x @ w.T, shared by the dense and the grouped kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.layouts import Interleaved, Swizzled
from mxfp8_kernels.core.packed import PackedTensor, layout_for
from mxfp8_kernels.tiles.selection import accumulation_span
from mxfp8_kernels.tiles.tables import Tile
from mxfp8_kernels.triton.block_scaled import block_scaled_mainloop
from mxfp8_kernels.triton.dequant import encoding_of
from mxfp8_kernels.triton.mainloop_a16 import a16_mainloop
from mxfp8_kernels.triton.numerics import decode_e4m3, scale_value


def weight_items(weight: PackedTensor) -> Tensor:
    """The weight's data in the type that `gemm` loads. Triton refuses FP8 pointers on Ampere."""
    layout, data = layout_for(weight), weight.data
    if weight.compute == "folded" or isinstance(layout, Swizzled) or data.itemsize == 2:
        return data
    return data.view(torch.int32 if isinstance(layout, Interleaved) else torch.uint8)


def tile_options(tile: Tile, weight: PackedTensor) -> dict[str, Any]:
    layout, k = layout_for(weight), weight.shape[-1]
    encoding = encoding_of(weight) if isinstance(layout, Interleaved) else None
    options: dict[str, Any] = {
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "SWAP_AB": tile.swap_ab,
        "EVEN_K": k % tile.block_k == 0,
        "SPAN": accumulation_span(k),
        "ENCODING": encoding,
        "SWIZZLED_K": k if isinstance(layout, Swizzled) else None,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    short_four_bit = encoding and encoding.bits == 4 and tile.block_m <= 16
    if short_four_bit and device.describe(weight.data.device).sm == 90:
        options["maxnreg"] = 128  # so that registers, like shared memory, allow 4 CTAs per SM
    return options


@triton.jit
def _pack_high_halves(x: tl.tensor) -> tl.tensor:
    """Packs the high 16 bits of two adjacent floats into one word.

    A bfloat16 tensor would save nothing, because Triton gives each element a whole register.
    """
    even, odd = x.to(tl.int32, bitcast=True).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return (even >> 16) & 0xFFFF | odd & -0x10000


@triton.jit
def _unpack_high_halves(words: tl.tensor) -> tl.tensor:
    pairs = tl.join(words << 16, words & -0x10000)
    return pairs.reshape(words.shape[0], 2 * words.shape[1]).to(tl.float32, bitcast=True)


@triton.jit
def _fp8_mainloop(
    left: tl.tensor,
    left_inside: tl.tensor,
    right: tl.tensor,
    right_inside: tl.tensor,
    length: int,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Inner products of `length` elements between the rows that `left` and `right` point to.

    With SPAN, the accumulator is promoted every SPAN columns (see MAX_FAST_ACCUMULATION).
    """
    ks = tl.arange(0, BLOCK_K)
    left_ptrs, right_ptrs = left[:, None] + ks[None, :], right[None, :] + ks[:, None]
    acc = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    promoted = tl.zeros((left.shape[0], right.shape[0] // 2), tl.int32)
    for k in range(0, length, BLOCK_K):
        left_mask, right_mask = left_inside[:, None], right_inside[None, :]
        if not EVEN_K:
            left_mask = left_mask & (ks < length - k)[None, :]
            right_mask = right_mask & (ks < length - k)[:, None]
        acc = tl.dot(tl.load(left_ptrs, left_mask, 0.0), tl.load(right_ptrs, right_mask, 0.0), acc)
        left_ptrs += BLOCK_K
        right_ptrs += BLOCK_K
        if SPAN is not None:  # noqa: SIM102
            if (k + BLOCK_K) % SPAN == 0:
                # The high 16 bits of the total move to `promoted`, at half a register each. The
                # tensor core goes on accumulating from the small remainder.
                acc += _unpack_high_halves(promoted)
                promoted = _pack_high_halves(acc)
                acc -= _unpack_high_halves(promoted)
    if SPAN is not None:
        acc += _unpack_high_halves(promoted)
    return acc


@triton.jit
def _plain_mxfp8_mainloop(
    x_rows: tl.tensor,
    x_inside: tl.tensor,
    w_rows: tl.tensor,
    scale_rows: tl.tensor,
    w_inside: tl.tensor,
    K: int,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """w @ x.T on 16-bit tensor cores, for MXFP8 weights in the plain row-major layout.

    The weights are the left operand, which the MMA can read from registers.
    """
    BLOCK_N: tl.constexpr = w_rows.shape[0]
    acc = tl.zeros((BLOCK_N, x_rows.shape[0]), tl.float32)
    for k in range(0, K, BLOCK_K):
        ks = k + tl.arange(0, BLOCK_K)
        blocks = k // 32 + tl.arange(0, BLOCK_K // 32)
        x = tl.load(x_rows[None, :] + ks[:, None], x_inside[None, :] & (ks < K)[:, None], 0.0)
        w = tl.load(w_rows[:, None] + ks[None, :], w_inside[:, None] & (ks < K)[None, :], 0)
        present = w_inside[:, None] & (blocks < K // 32)[None, :]
        scales = scale_value(tl.load(scale_rows[:, None] + blocks[None, :], present, 127))
        w = decode_e4m3(w).reshape(BLOCK_N, BLOCK_K // 32, 32) * scales[:, :, None]
        acc = tl.dot(w.reshape(BLOCK_N, BLOCK_K).to(x.dtype), x, acc)
    return acc


@triton.jit
def band_of_scales(
    scales_ptr: tl.tensor, expert: tl.tensor, band: tl.tensor, N: int, SWIZZLED_K: tl.constexpr
) -> tl.tensor:
    """The scale pointer for `gemm`. Swizzled scales advance to a band of 128 rows; others stay."""
    if SWIZZLED_K is not None:
        band_bytes: tl.constexpr = (SWIZZLED_K + 127) // 128 * 512
        scales_ptr += (expert * tl.cdiv(N, 128) + band).to(tl.int64) * band_bytes
    return scales_ptr


@triton.jit
def gemm(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    x_rows: tl.tensor,
    x_inside: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    w_rows: tl.tensor,
    w_inside: tl.tensor,
    K: int,
    start: int,
    SPLIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    EVEN_K: tl.constexpr,
    SPAN: tl.constexpr,
    ENCODING: tl.constexpr,
    SWIZZLED_K: tl.constexpr,
) -> tl.tensor:
    """One float32 tile [x_rows, w_rows] of x @ w.T, with the scales applied.

    Row indices are int64, and both matrices are contiguous. The tile covers all of K, or SPLIT
    columns from `start`. The main loop for plain MXFP8 weights does not support SPLIT.
    """
    if ENCODING is not None:
        out = tl.trans(a16_mainloop(
            x_ptr, x_rows, x_inside, w_ptr, w_scales_ptr, w_rows, w_inside,
            start, SPLIT, BLOCK_K, ENCODING,
        ))  # fmt: skip
    elif SWIZZLED_K is not None:
        out = tl.trans(block_scaled_mainloop(
            x_ptr, x_scales_ptr, x_rows, x_inside, w_ptr, w_scales_ptr, w_rows, w_inside,
            start, SPLIT, BLOCK_K, SWIZZLED_K,
        ))  # fmt: skip
    elif x_scales_ptr is None:
        x, w = x_ptr + x_rows * K, w_ptr + w_rows * K
        scale_rows = w_scales_ptr + w_rows * (K // 32)
        out = tl.trans(_plain_mxfp8_mainloop(x, x_inside, w, scale_rows, w_inside, K, BLOCK_K))
    else:  # both operands are E4M3 with one scale per row
        x, w = x_ptr + start + x_rows * K, w_ptr + start + w_rows * K
        length = K
        if SPLIT is not None:
            length = tl.multiple_of(tl.minimum(K - start, SPLIT), 32)
        if SWAP_AB:
            # The scales are loaded before the loop to hide their latency. The wide tiles of the
            # other branch cannot spare the registers.
            x_scales = tl.load(x_scales_ptr + x_rows, x_inside, 0.0)
            w_scales = tl.load(w_scales_ptr + w_rows, w_inside, 0.0)
            out = tl.trans(_fp8_mainloop(w, w_inside, x, x_inside, length, BLOCK_K, EVEN_K, SPAN))
        else:
            out = _fp8_mainloop(x, x_inside, w, w_inside, length, BLOCK_K, EVEN_K, SPAN)
            x_scales = tl.load(x_scales_ptr + x_rows, x_inside, 0.0)
            w_scales = tl.load(w_scales_ptr + w_rows, w_inside, 0.0)
        out = out * x_scales[:, None] * w_scales[None, :]
    return out
