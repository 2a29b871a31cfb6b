"""Weights of 4 to 16 bits, decoded in registers two at a time.

It uses no FP8 types, and assembly only for NVIDIA, so that it compiles for Ampere and Intel too.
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
from mxfp8_kernels.triton.launch import await_inputs, launch

# Width and exponent width. No exponent means an integer, stored as q + 8.
_ELEMENTS = {
    E4M3: (8, 4),
    torch.float8_e5m2: (8, 5),
    torch.uint8: (4, 2),
    torch.int32: (4, 0),
    torch.bfloat16: (16, 8),
    torch.float16: (16, 5),
}
# By the types of elements and scales: the power of two by which `_quick_weights` are too small.
# It is the most that leaves the digits of every weight from 2^-120 up as they are.
_SHRINKAGE = {(torch.int32, torch.bfloat16): 6, (torch.uint8, torch.uint8): 12}


class Encoding(NamedTuple):
    """What a kernel is compiled for. The weights have `layouts.Interleaved`."""

    bits: int
    exponent_bits: int
    k: int
    groups: int  # scales in a row
    # Whether 16-bit products keep subnormal factors, as NVIDIA's do. Else they go through float32.
    narrow: bool
    runs_of_four: bool  # whether Triton gives each thread four neighbours along K, as for mma.sync
    shrinkage: int  # 0 if there is no quick way of decoding


def encoding_of(weight: PackedTensor) -> Encoding:
    gpu, (bits, exponent_bits) = device.describe(weight.data.device), _ELEMENTS[weight.data.dtype]
    sizes, nvidia = (weight.shape[-1], weight.scales.shape[-1]), gpu.kind == "cuda"
    types = weight.data.dtype, weight.scales.dtype
    shrinkage = _SHRINKAGE.get(types, 0) if nvidia and sizes[1] > 1 else 0
    runs_of_four = nvidia and not 90 <= gpu.sm < 120
    return Encoding(bits, exponent_bits, *sizes, nvidia, runs_of_four, shrinkage)


@triton.jit
def _pairs(
    words: tl.tensor, SLOT: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr, QUICK: tl.constexpr
) -> tl.tensor:
    """That slot of both halves, as the bits of two floats."""
    if W.exponent_bits == 0 and QUICK:  # the bfloat16 that counts in steps of 2^-129
        pairs = (words << 4 if SLOT == 0 else words >> 4 * (SLOT - 1)) & 0x00F000F0
    elif W.exponent_bits == 0:  # the lowest bits of a float that counts in ones
        pairs = (words >> 4 * SLOT) & 0x000F000F | (0x43004300 if DTYPE.is_bf16() else 0x64006400)
    elif W.bits == 4 and DTYPE.is_bf16():  # one product puts a copy under each field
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
def _decode(
    words: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr, QUICK: tl.constexpr
) -> tl.tensor:
    """Words [rows, 4 Q] to the elements in order, floats still short of DTYPE's exponent bias.

    Only joins and constants, no `arange`: Triton then decodes in the tensor core's own layout, and
    else sends the decoded weights through shared memory.
    """
    ROWS: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 32 // W.bits
    words = words.to(tl.uint32, bitcast=True).reshape(ROWS, words.shape[1] // 4, 4)
    if W.bits == 8:
        pairs = tl.join(_pairs(words, 0, W, DTYPE, QUICK), _pairs(words, 1, W, DTYPE, QUICK))
    else:
        even = tl.join(_pairs(words, 0, W, DTYPE, QUICK), _pairs(words, 2, W, DTYPE, QUICK))
        odd = tl.join(_pairs(words, 1, W, DTYPE, QUICK), _pairs(words, 3, W, DTYPE, QUICK))
        pairs = tl.join(even, odd).reshape(ROWS, K // 32, 4, 4)
    pairs = pairs.permute(0, 1, 3, 2)
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.reshape(ROWS, K).to(DTYPE, bitcast=True)


@triton.jit
def float_scales(scales: tl.tensor) -> tl.tensor:
    """Finite E8M0 bytes, or floats, as float32."""
    if scales.dtype.is_uint8():
        scales = tl.maximum(scales.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def _weights(
    words: tl.tensor, scales: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Elements times their scales [rows, steps], if there are any."""
    # An E8M0 scale as a float16 would underflow before the weight does.
    FITS: tl.constexpr = (
        DTYPE if scales is None else (tl.bfloat16 if scales.dtype.is_uint8() else scales.dtype)
    )
    NARROW: tl.constexpr = W.narrow and FITS == DTYPE
    RAW: tl.constexpr = DTYPE if NARROW else tl.float16
    w = _decode(words, W, RAW, False)
    if W.exponent_bits == 0:
        w -= tl.full((1, 1), 136 if RAW.is_bf16() else 1032, RAW)
    elif W.exponent_bits < 15 - RAW.fp_mantissa_width:
        BIAS: tl.constexpr = (1 << (W.exponent_bits - 1)) - 1
        w *= tl.full((1, 1), 2.0 ** (RAW.exponent_bias - BIAS), RAW)
    if scales is not None:
        if not NARROW:
            factors = float_scales(scales)
        elif scales.dtype.is_uint8():
            factors = tl.maximum(scales.to(tl.int32) << 7, 0x40).to(tl.int16).to(RAW, bitcast=True)
        else:
            factors = scales
        steps = w.reshape(w.shape[0], scales.shape[1], w.shape[1] // scales.shape[1])
        w = (steps.to(factors.dtype) * factors[:, :, None]).reshape(w.shape)
    return w.to(DTYPE)


@triton.jit
def _quick_weights(words: tl.tensor, scales: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """4-bit weights over 2^shrinkage, as bfloat16, in one multiplication instead of two.

    The scale takes on the exponent bias that the elements lack. Where it overflows with that, from
    32 for INT4 and 2^14 for MXFP4, the weights are Inf or NaN.
    """
    w = _decode(words, W, tl.bfloat16, True)
    steps = w.reshape(w.shape[0], scales.shape[1], w.shape[1] // scales.shape[1])
    if W.exponent_bits == 0:
        factors = scales * tl.full((1, 1), 2.0 ** (129 - W.shrinkage), w.dtype)
        offsets = scales * tl.full((1, 1), -8.0 / (1 << W.shrinkage), w.dtype)
    else:
        scales = tl.inline_asm_elementwise(  # four bytes to the exponents of two pairs
            "prmt.b32 $1, $2, 0, 0x4342; prmt.b32 $0, $2, 0, 0x4140;"
            "shl.b32 $0, $0, 7; shl.b32 $1, $1, 7;",
            "=r,=r,r",
            [scales],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
        factors = scales * tl.full((1, 1), 2.0 ** (126 - W.shrinkage), w.dtype)
        offsets = tl.full((1, 1), 0.0, w.dtype)
    # Triton would take the pairs apart for a single operation.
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
    QUICK: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K] from column k, a multiple of that. Under 16 bits, `w_ptr` is int32.

    If K is whole blocks, each row may be `ahead` of k by some of them.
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
        w = _quick_weights(w, scales, W) if QUICK else _weights(w, scales, W, DTYPE)
    elif W.bits < 16:
        w = _weights(w, None, W, DTYPE)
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
    await_inputs(HOPPER)
    rows, k = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * WIDTH
    sources = first + tl.minimum(rows, count - 1)
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    ahead = tl.zeros((1,), tl.int32)
    w = load_weights(w_ptr, scales_ptr, sources, ahead, k, WIDTH, W, DTYPE, True, False)
    columns = k + tl.arange(0, WIDTH)
    inside = (rows < count)[:, None] & (columns < W.k)[None, :]
    tl.store(out_ptr + rows[:, None] * W.k + columns[None, :], w, inside)


def widen(weight: PackedTensor, rows: slice, dtype: torch.dtype) -> Tensor:
    """Those rows of a weight [N, K] of 4 or 8 bits, as 16-bit. Safe under CUDA graph capture."""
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
