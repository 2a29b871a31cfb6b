"""Products of 16-bit activations with weights that are decoded in registers, two at a time.

Plain Triton, without inline assembly or FP8 types, so that it compiles for Ampere and Intel too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels import device
from mxfp8_kernels.formats import E4M3, PackedTensor
from mxfp8_kernels.integers import ceil_div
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


class Encoding(NamedTuple):
    """What a kernel is compiled for. The weights have `layouts.Interleaved`."""

    bits: int
    exponent_bits: int
    k: int
    groups: int  # scales in a row
    # Whether 16-bit products keep subnormal factors, as NVIDIA's do. Else they go through float32.
    narrow: bool
    runs_of_four: bool  # whether Triton gives each thread four neighbours along K, as for mma.sync


def encoding_of(weight: PackedTensor) -> Encoding:
    gpu, (bits, exponent_bits) = device.describe(weight.data.device), _ELEMENTS[weight.data.dtype]
    sizes, nvidia = (weight.shape[-1], weight.scales.shape[-1]), gpu.kind == "cuda"
    return Encoding(bits, exponent_bits, *sizes, nvidia, nvidia and not 90 <= gpu.sm < 120)


@triton.jit
def _pairs(words: tl.tensor, SLOT: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """That slot of both halves, as the bits of two floats."""
    if W.exponent_bits == 0:  # the lowest bits of a float that counts in ones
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
def _decode(words: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Words [rows, 4 Q] to the elements in order, floats still short of DTYPE's exponent bias.

    Only joins and constants, no `arange`: Triton then decodes in the tensor core's own layout, and
    else sends the decoded weights through shared memory.
    """
    ROWS: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 32 // W.bits
    words = words.to(tl.uint32, bitcast=True).reshape(ROWS, words.shape[1] // 4, 4)
    if W.bits == 8:
        pairs = tl.join(_pairs(words, 0, W, DTYPE), _pairs(words, 1, W, DTYPE))
    else:
        even = tl.join(_pairs(words, 0, W, DTYPE), _pairs(words, 2, W, DTYPE))
        odd = tl.join(_pairs(words, 1, W, DTYPE), _pairs(words, 3, W, DTYPE))
        pairs = tl.join(even, odd).reshape(ROWS, K // 32, 4, 4)
    pairs = pairs.permute(0, 1, 3, 2)
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.reshape(ROWS, K).to(DTYPE, bitcast=True)


@triton.jit
def _factors(scales: tl.tensor) -> tl.tensor:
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
    w = _decode(words, W, RAW)
    if W.exponent_bits == 0:
        w -= tl.full((1, 1), 136 if RAW.is_bf16() else 1032, RAW)
    elif W.exponent_bits < 15 - RAW.fp_mantissa_width:
        BIAS: tl.constexpr = (1 << (W.exponent_bits - 1)) - 1
        w *= tl.full((1, 1), 2.0 ** (RAW.exponent_bias - BIAS), RAW)
    if scales is not None:
        if not NARROW:
            factors = _factors(scales)
        elif scales.dtype.is_uint8():
            factors = tl.maximum(scales.to(tl.int32) << 7, 0x40).to(tl.int16).to(RAW, bitcast=True)
        else:
            factors = scales
        steps = w.reshape(w.shape[0], scales.shape[1], w.shape[1] // scales.shape[1])
        w = (steps.to(factors.dtype) * factors[:, :, None]).reshape(w.shape)
    return w.to(DTYPE)


@triton.jit
def _load_weights(
    w_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    k: int,
    BLOCK_K: tl.constexpr,
    W: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K] from column k, a multiple of that. Under 16 bits, `w_ptr` is int32."""
    PER_ITEM: tl.constexpr = 1 if W.bits == 16 else 32 // W.bits
    EVEN: tl.constexpr = W.k % BLOCK_K == 0
    items = tl.multiple_of(k // PER_ITEM, BLOCK_K // PER_ITEM) + tl.arange(0, BLOCK_K // PER_ITEM)
    w_ptrs = w_ptr + rows[:, None] * (W.k // PER_ITEM) + items[None, :]
    w = tl.load(w_ptrs) if EVEN else tl.load(w_ptrs, (items < W.k // PER_ITEM)[None, :], 0)
    if SCALED:
        GROUP: tl.constexpr = W.k // W.groups
        STEP: tl.constexpr = GROUP & -GROUP if GROUP & -GROUP < BLOCK_K else BLOCK_K
        if STEP == GROUP:
            groups = tl.multiple_of(k // GROUP, BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP)
        else:
            groups = (k + STEP * tl.arange(0, BLOCK_K // STEP)) // GROUP
        ptrs = scales_ptr + rows[:, None] * W.groups + groups[None, :]
        scales = tl.load(ptrs) if EVEN else tl.load(ptrs, (groups < W.groups)[None, :], 0)
        w = _weights(w, scales, W, DTYPE)
    elif W.bits < 16:
        w = _weights(w, None, W, DTYPE)
    return w


@triton.jit
def decoded_product(
    x_ptr: tl.tensor,
    x_rows: tl.tensor,
    x_inside: tl.tensor,
    w_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    w_rows: tl.tensor,
    w_inside: tl.tensor,
    start: int,
    SPLIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """w @ x.T over SPLIT columns from `start`, which are whole tiles, or else over all.

    The weights go left, where they stay in registers. The loop's length is a constant: if it might
    be zero, Hopper's assembler would have each product wait for the one before.
    """
    w_rows = tl.where(w_inside, w_rows, 0)  # which spares the loop a mask
    ks = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + (x_rows * W.k + start)[None, :] + ks[:, None]
    acc = tl.zeros((w_rows.shape[0], x_rows.shape[0]), tl.float32)
    for k in range(0, W.k if SPLIT is None else SPLIT, BLOCK_K):
        present = x_inside[None, :]
        if W.k % BLOCK_K != 0:
            present = present & (ks < W.k - k)[:, None]
        x = tl.load(x_ptrs + k, present, 0.0)
        w = _load_weights(w_ptr, scales_ptr, w_rows, start + k, BLOCK_K, W, x.dtype, W.groups > 1)
        if W.runs_of_four and W.bits < 16:  # one shuffle of K on both sides, which moves nothing
            ws = w.reshape(w.shape[0], BLOCK_K // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
            xs = x.reshape(BLOCK_K // 16, 2, 4, 2, x.shape[1]).permute(0, 2, 1, 3, 4)
            w, x = ws.reshape(w.shape), xs.reshape(x.shape)
        acc = tl.dot(w, x, acc)
    if W.groups == 1:
        acc *= _factors(tl.load(scales_ptr + w_rows))[:, None]
    return acc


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
    w = _load_weights(w_ptr, scales_ptr, sources, k, WIDTH, W, out_ptr.dtype.element_ty, True)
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
