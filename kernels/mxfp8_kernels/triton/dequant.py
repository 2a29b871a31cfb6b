"""Loads weights of 4 to 16 bits and dequantizes them in registers, two per 32-bit operation.

The code uses no FP8 types, and uses assembly only on NVIDIA GPUs, so it also compiles for Ampere
and for Intel GPUs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import E4M3
from mxfp8_kernels.triton.launch import launch, pdl_wait

# (bits, exponent bits) of an element, by storage type. 0 exponent bits is INT4, stored as q + 8.
_ELEMENTS = {
    E4M3: (8, 4),
    torch.float8_e5m2: (8, 5),
    torch.uint8: (4, 2),
    torch.int32: (4, 0),
    torch.bfloat16: (16, 8),
    torch.float16: (16, 5),
}
# `_dequantize_fast` returns weights divided by 2 to this power, by (element type, scale type). Each
# is the largest power that loses no bits of any weight of 2^-120 or more.
_DOWNSCALE_LOG2 = {(torch.int32, torch.bfloat16): 6, (torch.uint8, torch.uint8): 12}


class Encoding(NamedTuple):
    """The weight format and GPU traits that a kernel is compiled for.

    The weights are stored in `layouts.Interleaved`.
    """

    bits: int
    exponent_bits: int
    k: int
    groups: int  # scales in a row
    # Whether 16-bit multiplication keeps subnormal inputs, as it does on NVIDIA GPUs. If not,
    # dequantization goes through float32.
    keeps_subnormals: bool
    runs_of_four: bool  # whether a thread holds four adjacent elements along K, as for mma.sync
    downscale_log2: int  # 0 if `_dequantize_fast` does not apply


def encoding_of(weight: PackedTensor) -> Encoding:
    gpu, (bits, exponent_bits) = device.describe(weight.data.device), _ELEMENTS[weight.data.dtype]
    sizes, nvidia = (weight.shape[-1], weight.scales.shape[-1]), gpu.kind == "cuda"
    types = weight.data.dtype, weight.scales.dtype
    downscale_log2 = _DOWNSCALE_LOG2.get(types, 0) if nvidia and sizes[1] > 1 else 0
    runs_of_four = nvidia and not 90 <= gpu.sm < 120
    return Encoding(bits, exponent_bits, *sizes, nvidia, runs_of_four, downscale_log2)


@triton.jit
def _pairs(
    words: tl.tensor, SLOT: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    """Extracts element SLOT of both 16-bit halves of each word, as the bits of two DTYPE floats."""
    if W.exponent_bits == 0 and FAST:  # as a bfloat16, the code times 2^-129
        pairs = (words << 4 if SLOT == 0 else words >> 4 * (SLOT - 1)) & 0x00F000F0
    elif W.exponent_bits == 0:  # the code plus 128 (bfloat16) or 1024 (float16)
        pairs = (words >> 4 * SLOT) & 0x000F000F | (0x43004300 if DTYPE.is_bf16() else 0x64006400)
    elif W.bits == 4 and DTYPE.is_bf16():  # one multiply shifts both sign and magnitude
        SHIFT: tl.constexpr = SLOT % 2 * 4
        copies = ((words >> SLOT // 2 * 8) & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT)
        pairs = copies & 0x81C081C0
    else:
        GAP: tl.constexpr = 15 - DTYPE.fp_mantissa_width - W.exponent_bits
        MAGNITUDE: tl.constexpr = ((1 << (W.bits - 1)) - 1) << (16 - W.bits - GAP)
        tops = words << (16 - W.bits * (SLOT + 1))
        pairs = tops & 0x80008000 | (tops >> GAP) & (MAGNITUDE * 0x10001)
    return pairs


@triton.jit
def _unpack(
    words: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    """Unpacks 32-bit words [rows, a multiple of 4] into their elements, in column order.

    The results are DTYPE floats whose exponent bias, or integer offset, is not yet corrected. Only
    joins, reshapes and constants are used, because Triton then works in the tensor core's register
    layout. An `arange` would make it send the weights through shared memory.
    """
    ROWS: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 32 // W.bits
    words = words.to(tl.uint32, bitcast=True).reshape(ROWS, words.shape[1] // 4, 4)
    if W.bits == 8:
        pairs = tl.join(_pairs(words, 0, W, DTYPE, FAST), _pairs(words, 1, W, DTYPE, FAST))
    else:
        even = tl.join(_pairs(words, 0, W, DTYPE, FAST), _pairs(words, 2, W, DTYPE, FAST))
        odd = tl.join(_pairs(words, 1, W, DTYPE, FAST), _pairs(words, 3, W, DTYPE, FAST))
        pairs = tl.join(even, odd).reshape(ROWS, K // 32, 4, 4)
    pairs = pairs.permute(0, 1, 3, 2)
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.reshape(ROWS, K).to(DTYPE, bitcast=True)


@triton.jit
def float_scales(scales: tl.tensor) -> tl.tensor:
    """Converts scales, which are finite E8M0 bytes or floats, to float32."""
    if scales.dtype.is_uint8():
        scales = tl.maximum(scales.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def _dequantize(
    words: tl.tensor, scales: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The elements in `words` as DTYPE, times their scales [rows, steps] if there are any."""
    # The 16-bit type that holds the scales. In float16, an E8M0 scale would underflow before the
    # weight does.
    FITS: tl.constexpr = (
        DTYPE if scales is None else (tl.bfloat16 if scales.dtype.is_uint8() else scales.dtype)
    )
    IN_16_BITS: tl.constexpr = W.keeps_subnormals and FITS == DTYPE
    RAW: tl.constexpr = DTYPE if IN_16_BITS else tl.float16
    w = _unpack(words, W, RAW, False)
    if W.exponent_bits == 0:
        w -= tl.full((1, 1), 136 if RAW.is_bf16() else 1032, RAW)
    elif W.exponent_bits < 15 - RAW.fp_mantissa_width:
        BIAS: tl.constexpr = (1 << (W.exponent_bits - 1)) - 1
        w *= tl.full((1, 1), 2.0 ** (RAW.exponent_bias - BIAS), RAW)
    if scales is not None:
        if not IN_16_BITS:
            factors = float_scales(scales)
        elif scales.dtype.is_uint8():
            factors = tl.maximum(scales.to(tl.int32) << 7, 0x40).to(tl.int16).to(RAW, bitcast=True)
        else:
            factors = scales
        steps = w.reshape(w.shape[0], scales.shape[1], w.shape[1] // scales.shape[1])
        w = (steps.to(factors.dtype) * factors[:, :, None]).reshape(w.shape)
    return w.to(DTYPE)


@triton.jit
def _dequantize_fast(words: tl.tensor, scales: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Dequantizes 4-bit weights to bfloat16 with one FMA per pair, in place of two operations.

    The result is divided by 2^downscale_log2. The correction of the elements' exponent bias is
    moved into the scale. That overflows for scales of 32 or more (INT4) or 2^14 or more (MXFP4),
    and the weights are then Inf or NaN.
    """
    w = _unpack(words, W, tl.bfloat16, True)
    steps = w.reshape(w.shape[0], scales.shape[1], w.shape[1] // scales.shape[1])
    if W.exponent_bits == 0:
        factors = scales * tl.full((1, 1), 2.0 ** (129 - W.downscale_log2), w.dtype)
        offsets = scales * tl.full((1, 1), -8.0 / (1 << W.downscale_log2), w.dtype)
    else:
        scales = tl.inline_asm_elementwise(  # four E8M0 bytes to two bfloat16 pairs
            "prmt.b32 $1, $2, 0, 0x4342; prmt.b32 $0, $2, 0, 0x4140;"
            "shl.b32 $0, $0, 7; shl.b32 $1, $1, 7;",
            "=r,=r,r",
            [scales],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
        factors = scales * tl.full((1, 1), 2.0 ** (126 - W.downscale_log2), w.dtype)
        offsets = tl.full((1, 1), 0.0, w.dtype)
    # This is assembly because Triton would split each pair for a lone operation.
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;",
        "=r,r,r,r",
        [steps, factors[:, :, None], offsets[:, :, None]],
        tl.bfloat16,
        is_pure=True,
        pack=2,
    ).reshape(w.shape)


@triton.jit
def load_weights(
    w_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    ahead: tl.tensor,
    k: int,
    BLOCK_K: tl.constexpr,
    W: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantizes [rows, BLOCK_K] weights from column k, a multiple of BLOCK_K.

    For elements of under 16 bits, `w_ptr` points to int32. Each row is read `ahead` blocks of
    BLOCK_K further on, which must be 0 unless BLOCK_K divides K.
    """
    PER_ITEM: tl.constexpr = 1 if W.bits == 16 else 32 // W.bits
    ITEMS: tl.constexpr = BLOCK_K // PER_ITEM
    EVEN: tl.constexpr = W.k % BLOCK_K == 0
    items = tl.multiple_of(k // PER_ITEM, ITEMS) + tl.arange(0, ITEMS)
    w_ptrs = w_ptr + (rows * (W.k // PER_ITEM) + ahead * ITEMS)[:, None] + items[None, :]
    w = tl.load(w_ptrs) if EVEN else tl.load(w_ptrs, (items < W.k // PER_ITEM)[None, :], 0)
    if SCALED:
        GROUP: tl.constexpr = W.k // W.groups
        STEP: tl.constexpr = GROUP & -GROUP if GROUP & -GROUP < BLOCK_K else BLOCK_K
        STEPS: tl.constexpr = BLOCK_K // STEP
        if STEP == GROUP:
            groups = (tl.multiple_of(k // GROUP, STEPS) + tl.arange(0, STEPS))[None, :]
            ptrs = scales_ptr + (rows * W.groups + ahead * STEPS)[:, None] + groups
        else:
            groups = (k + ahead[:, None] * BLOCK_K + STEP * tl.arange(0, STEPS)[None, :]) // GROUP
            ptrs = scales_ptr + rows[:, None] * W.groups + groups
        scales = tl.load(ptrs) if EVEN else tl.load(ptrs, groups < W.groups, 0)
        w = _dequantize_fast(w, scales, W) if FAST else _dequantize(w, scales, W, DTYPE)
    elif W.bits < 16:
        w = _dequantize(w, None, W, DTYPE)
    return w


@triton.jit(do_not_specialize=["first", "count"])
def _widen_kernel(
    w_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first: int,
    count: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    W: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    rows, k = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * WIDTH
    sources = first + tl.minimum(rows, count - 1)
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    ahead = tl.zeros((1,), tl.int32)
    w = load_weights(w_ptr, scales_ptr, sources, ahead, k, WIDTH, W, DTYPE, True, False)
    columns = k + tl.arange(0, WIDTH)
    inside = (rows < count)[:, None] & (columns < W.k)[None, :]
    tl.store(out_ptr + rows[:, None] * W.k + columns[None, :], w, inside)


def widen(weight: PackedTensor, rows: slice, dtype: torch.dtype) -> Tensor:
    """Dequantizes `rows` of a 4- or 8-bit weight [N, K] to the 16-bit `dtype`.

    Safe under CUDA graph capture.
    """
    count, k = rows.stop - rows.start, weight.shape[1]
    out = torch.empty((count, k), dtype=dtype, device=weight.data.device)
    launch(
        _widen_kernel,
        (ceil_div(count, 8), ceil_div(k, 512)),
        *(weight.data.view(torch.int32), weight.scales, out, rows.start, count),
        ROWS=8,
        WIDTH=512,
        W=encoding_of(weight),
    )
    return out
