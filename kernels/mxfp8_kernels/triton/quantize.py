"""The Triton kernels behind the public quantization functions.

Their inputs must be contiguous and not empty.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.formats import (
    BLOCK,
    E4M3,
    MIN_GROUP_AMAX,
    NEGLIGIBLE_WEIGHT,
    FoldedTensor,
    MXTensor,
)
from mxfp8_kernels.triton.launch import launch, pdl_wait
from mxfp8_kernels.triton.numerics import (
    decode_e4m3,
    encode_e4m3,
    inverse_scale,
    magnitude_bits,
    scale_byte,
    scale_value,
)

_ELEMENTS_PER_PROGRAM = 2048


@triton.jit(do_not_specialize=["blocks"])
def _quantize_kernel(
    x_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    blocks: int,
    RCEIL: tl.constexpr,
    BLOCKS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    offsets = block[:, None] * 32 + tl.arange(0, 32)[None, :]
    inside = block < blocks
    x = tl.load(x_ptr + offsets, inside[:, None], 0.0).to(tl.float32)
    byte = scale_byte(tl.max(magnitude_bits(x), 1), RCEIL)
    data = encode_e4m3(x * inverse_scale(byte)[:, None], HOPPER)
    tl.store(data_ptr + offsets, data, inside[:, None])
    tl.store(scales_ptr + block, byte.to(tl.uint8), inside)


def quantize(x: Tensor, rounding: str) -> MXTensor:
    data = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    scales = torch.empty((*x.shape[:-1], x.shape[-1] // BLOCK), dtype=torch.uint8, device=x.device)
    blocks, per_program = scales.numel(), _ELEMENTS_PER_PROGRAM // BLOCK
    launch(
        _quantize_kernel,
        (ceil_div(blocks, per_program),),
        *(x, data, scales, blocks),
        RCEIL=rounding == "rceil",
        BLOCKS=per_program,
    )
    return MXTensor(data.view(E4M3), scales)


@triton.jit
def _load_blocks(
    data_ptr: tl.tensor, scales_ptr: tl.tensor, block: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    data = tl.load(data_ptr + block[:, None] * 32 + tl.arange(0, 32)[None, :], inside[:, None], 0)
    values = decode_e4m3(data) * scale_value(tl.load(scales_ptr + block, inside, 127))[:, None]
    return tl.where((data & 0x7F) == 0x7F, float("nan"), values)


@triton.jit
def _row_scale_byte(
    data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor, blocks: int, BLOCKS: tl.constexpr
) -> tl.tensor:
    amax = tl.zeros((BLOCKS, 32), tl.int32)
    for start in range(0, blocks, BLOCKS):
        block = start + tl.arange(0, BLOCKS)
        values = _load_blocks(data_ptr, scales_ptr, row * blocks + block, block < blocks)
        amax = tl.maximum(amax, magnitude_bits(values))
    return scale_byte(tl.max(amax), True)


@triton.jit
def _fold_kernel(
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    blocks: int,
    BLOCKS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    byte = _row_scale_byte(data_ptr, scales_ptr, row, blocks, BLOCKS)
    tl.store(row_scales_ptr + row, scale_value(byte))
    for start in range(0, blocks, BLOCKS):
        block = start + tl.arange(0, BLOCKS)
        values = _load_blocks(data_ptr, scales_ptr, row * blocks + block, block < blocks)
        offsets = (row * blocks + block)[:, None] * 32 + tl.arange(0, 32)[None, :]
        folded = encode_e4m3(values * inverse_scale(byte), HOPPER)
        tl.store(out_ptr + offsets, folded, (block < blocks)[:, None])


def fold(q: MXTensor) -> FoldedTensor:
    data = torch.empty(q.shape, dtype=torch.uint8, device=q.data.device)
    scales = torch.empty(q.shape[:-1], dtype=torch.float32, device=q.data.device)
    launch(
        _fold_kernel,
        (scales.numel(),),
        *(q.data.view(torch.uint8), q.scales, data, scales, q.scales.shape[-1]),
        BLOCKS=_ELEMENTS_PER_PROGRAM // BLOCK,
    )
    return FoldedTensor(data.view(E4M3), scales)


@triton.jit
def _folding_errors_kernel(
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    blocks: int,
    NEGLIGIBLE: tl.constexpr,
    BLOCKS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    byte = _row_scale_byte(data_ptr, scales_ptr, row, blocks, BLOCKS)
    errors, counted = tl.zeros((BLOCKS,), tl.float32), tl.zeros((BLOCKS,), tl.float32)
    for start in range(0, blocks, BLOCKS):
        block = start + tl.arange(0, BLOCKS)
        values = _load_blocks(data_ptr, scales_ptr, row * blocks + block, block < blocks)
        folded = decode_e4m3(encode_e4m3(values * inverse_scale(byte), HOPPER)) * scale_value(byte)
        largest = tl.max(tl.abs(values), 1)
        counts = largest >= NEGLIGIBLE
        # Each block is first scaled to E4M3's range, so that its squares cannot overflow.
        unit = inverse_scale(scale_byte(magnitude_bits(largest), True))[:, None]
        change, size = (folded - values) * unit, values * unit
        energy = tl.where(counts, tl.sum(size * size, 1), 1.0)
        errors += tl.where(counts, tl.sum(change * change, 1) / energy, 0.0)
        counted += counts.to(tl.float32)
    tl.store(out_ptr + 2 * row, tl.sum(errors))
    tl.store(out_ptr + 2 * row + 1, tl.sum(counted))


def folding_errors(q: MXTensor) -> Tensor:
    """`reference.folding_errors` for a finite q [rows, K], summed in a different order."""
    out = torch.empty((len(q.data), 2), dtype=torch.float32, device=q.data.device)
    launch(
        _folding_errors_kernel,
        (len(out),),
        *(q.data.view(torch.uint8), q.scales, out, q.scales.shape[-1]),
        NEGLIGIBLE=NEGLIGIBLE_WEIGHT,
        BLOCKS=_ELEMENTS_PER_PROGRAM // BLOCK,
    )
    return out


@triton.jit
def _quotient(x: tl.tensor, divisor: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """x / divisor, by the refinement that `div_rn` does once it has the reciprocal.

    The operands must be far from float32's limits.
    """
    estimate = x * reciprocal
    return tl.fma(tl.fma(estimate, divisor, x * -1.0), reciprocal * -1.0, estimate)  # keeps -0


@triton.jit(do_not_specialize=["rows", "row_stride", "group_stride"])
def _quantize_groups_kernel(
    x_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: int,
    row_stride: int,
    group_stride: int,
    GROUPS_PER_ROW: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BAND: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    UE8M0: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Quantizes GROUPS groups per program.

    Groups are numbered down a band of BAND rows first, and then along the rows.
    """
    index = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    row = index // (BAND * GROUPS_PER_ROW) * BAND + index % BAND
    along = index // BAND % GROUPS_PER_ROW
    group, column = row * GROUPS_PER_ROW + along, tl.arange(0, PADDED_SIZE)[None, :]
    inside = (row < rows)[:, None] & (column < SIZE)
    sources = x_ptr + group[:, None] * SIZE + column
    at = row * row_stride + along * group_stride
    pdl_wait(HOPPER)  # as late as possible, so the index math overlaps the previous kernel
    x = tl.load(sources, inside, 0.0).to(tl.float32)
    floor = magnitude_bits(tl.full((GROUPS,), MIN_AMAX, tl.float32))
    amax = tl.maximum(tl.max(magnitude_bits(x), 1), floor)
    if UE8M0:
        byte = scale_byte(amax, True)
        scale = scale_value(byte)
        scaled = x * inverse_scale(byte)[:, None]
    elif HOPPER and x_ptr.dtype.element_ty.primitive_bitwidth == 16:
        largest = amax.to(tl.float32, bitcast=True)
        scale, reciprocal = _quotient(largest, 448.0, 1 / 448), 448.0 / largest  # NaN for Inf
        reciprocal = tl.fma(tl.fma(reciprocal, scale * -1.0, 1.0), reciprocal, reciprocal)
        scaled = _quotient(x, scale[:, None], reciprocal[:, None])
    else:
        scale = tl.div_rn(amax.to(tl.float32, bitcast=True), 448.0)
        scale = tl.where(amax >= 0x7F800000, float("nan"), scale)
        scaled = tl.div_rn(x, tl.broadcast_to(scale[:, None], x.shape))
    tl.store(data_ptr + group[:, None] * SIZE + column, encode_e4m3(scaled, HOPPER), inside)
    tl.store(scales_ptr + at, scale, row < rows)


def _launch_config(x: Tensor, scales: Tensor) -> tuple[int, int, int]:
    """The elements per program, the warps, and the rows in a band.

    A small input is bound by each thread's latency and not by memory, so it gets small programs.
    """
    elements = x.numel()
    if elements <= 1 << 16:
        return 256, 2, 1
    # Column-major scales are written 8 rows at a time, which fills a 32-byte memory sector.
    band = 8 if scales.stride(0) == 1 and len(x) >= 32 else 1
    if elements <= 1 << 23:
        return (1024 if elements <= 1 << 20 else _ELEMENTS_PER_PROGRAM), 8, band
    return (_ELEMENTS_PER_PROGRAM, 4, 1) if band == 1 else (4096, 8, band)


def quantize_groups(x: Tensor, scales: Tensor, ue8m0: bool) -> Tensor:
    """Returns x [rows, K] as E4M3, and fills `scales` [rows, groups], of any strides."""
    data = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    size = x.shape[1] // scales.shape[1]
    padded = power_of_two_above(size)
    elements, warps, band = _launch_config(x, scales)
    per_program = elements // padded
    launch(
        _quantize_groups_kernel,
        (ceil_div(ceil_div(len(x), band) * band * scales.shape[1], per_program),),
        *(x, data, scales, len(x), *scales.stride()),
        GROUPS_PER_ROW=scales.shape[1],
        SIZE=size,
        PADDED_SIZE=padded,
        GROUPS=per_program,
        BAND=band,
        MIN_AMAX=MIN_GROUP_AMAX,
        UE8M0=ue8m0,
        num_warps=warps,
    )
    return data.view(E4M3)
