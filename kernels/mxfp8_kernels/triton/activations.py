"""Prepares a GEMM's activations in one launch: an optional norm or activation, then quantizing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.core.operands import Activation, Norm, Operand
from mxfp8_kernels.formats import BLOCK, E4M3
from mxfp8_kernels.triton.launch import launch, pdl_wait
from mxfp8_kernels.triton.numerics import (
    encode_e4m3,
    inverse_scale,
    magnitude_bits,
    round_to_e4m3,
    scale_byte,
    scale_value,
)

# A longer row does not fit in one program's registers, and is read twice.
_MAX_ROW_IN_REGISTERS = 16384
_LARGEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _row(x_ptr: tl.tensor, stride: int) -> tl.tensor:
    """This program's row."""
    return x_ptr + tl.program_id(0).to(tl.int64) * stride


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """min(x, LIMIT), except that NaN stays NaN."""
    if LIMIT <= _LARGEST_FLOAT:
        x = tl.where(x > LIMIT, LIMIT, x)
    return x


@triton.jit
def activate(x: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`Activation`'s formula. `up` is None unless it is gated."""
    x = _at_most(x, ACTIVATION.gate_limit)
    if ACTIVATION.function == "silu":
        x *= tl.sigmoid(ACTIVATION.alpha * x)
    elif ACTIVATION.function == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION.function == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        x = tl.where(x < 0, 0.0, x * x)
    x = _at_most(x, ACTIVATION.result_limit)
    if ACTIVATION.gated:
        up = -_at_most(-_at_most(up, ACTIVATION.up_limit), ACTIVATION.up_limit)
        x *= up + ACTIVATION.up_offset
    return x


@triton.jit
def load_row(
    row_ptr: tl.tensor, columns: tl.tensor, K: tl.constexpr, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """Loads columns of a row as float32 and applies ACTIVATION, if any. Columns past K are 0."""
    step: tl.constexpr = 2 if ACTIVATION is not None and ACTIVATION.interleaved else 1
    x = tl.load(row_ptr + step * columns, columns < K, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        up = None
        if ACTIVATION.gated:
            up_ptr = row_ptr + (1 if ACTIVATION.interleaved else K)
            up = tl.load(up_ptr + step * columns, columns < K, 0.0).to(tl.float32)
        x = activate(x, up, ACTIVATION)
    return x


@triton.jit
def _store_e4m3(
    row_ptr: tl.tensor, columns: tl.tensor, x: tl.tensor, K: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    data = encode_e4m3(x, HOPPER).to(tl.float8e4nv, bitcast=True)
    tl.store(row_ptr + columns, data, columns < K)


@triton.jit
def quantize_row(
    row_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Quantizes one row to E4M3, with one scale.

    With TAIL, the row stays in registers as WIDTH + TAIL columns. Without it, only the first WIDTH
    columns do, and any others are read twice: once for the amax and once to quantize them.
    """
    columns = tl.arange(0, WIDTH)
    head = load_row(row_ptr, columns, K, ACTIVATION)
    amax = magnitude_bits(head)
    if TAIL is None:
        for start in range(WIDTH, K, WIDTH):
            amax = tl.maximum(
                amax, magnitude_bits(load_row(row_ptr, start + columns, K, ACTIVATION))
            )
        largest = tl.max(amax)
    else:
        tail = load_row(row_ptr, WIDTH + tl.arange(0, TAIL), K, ACTIVATION)
        largest = tl.maximum(tl.max(amax), tl.max(magnitude_bits(tail)))
    byte = scale_byte(largest, True)
    tl.store(scale_ptr, scale_value(byte))
    _store_e4m3(out_ptr, columns, head * inverse_scale(byte), K, HOPPER)
    if TAIL is None:
        for start in range(WIDTH, K, WIDTH):
            x = load_row(row_ptr, start + columns, K, ACTIVATION)
            _store_e4m3(out_ptr, start + columns, x * inverse_scale(byte), K, HOPPER)
    else:
        _store_e4m3(out_ptr, WIDTH + tl.arange(0, TAIL), tail * inverse_scale(byte), K, HOPPER)


@triton.jit
def _row_scaled_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    stride: int,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    source, target = _row(x_ptr, stride), _row(out_ptr, K)
    quantize_row(source, target, scales_ptr + tl.program_id(0), K, ACTIVATION, WIDTH, TAIL, HOPPER)


@triton.jit
def _normalize_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    stride: int,
    epsilon: float,
    offset: float,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    columns = tl.arange(0, WIDTH)
    own = tl.program_id(0).to(tl.int64) * K + columns
    x = load_row(_row(x_ptr, stride), columns, K, None)
    weight = load_row(weight_ptr, columns, K, None) + offset
    if residual_ptr is not None:
        x += tl.load(residual_ptr + own, columns < K, 0.0).to(tl.float32)
        tl.store(residual_ptr + own, x, columns < K)
    y = (x * tl.rsqrt(tl.sum(x * x) / K + epsilon) * weight).to(x_ptr.dtype.element_ty)
    if normalized_ptr is not None:
        tl.store(normalized_ptr + own, y, columns < K)
    y = y.to(tl.float32)
    byte = scale_byte(tl.max(magnitude_bits(y)), True)
    tl.store(scales_ptr + tl.program_id(0), scale_value(byte))
    _store_e4m3(_row(out_ptr, K), columns, y * inverse_scale(byte), K, HOPPER)


@triton.jit
def _sixteen_bit_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride: int,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_TO_MXFP8: tl.constexpr,
    BLOCKS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    columns = block[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = load_row(_row(x_ptr, stride), columns, K, ACTIVATION)
    if ROUND_TO_MXFP8:
        byte = scale_byte(tl.max(magnitude_bits(x), 1), True)[:, None]
        x = round_to_e4m3(x, byte, HOPPER)
    tl.store(_row(out_ptr, K) + columns, x, columns < K)


@triton.jit(do_not_specialize=["word_stride"])
def _group_scaled_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    stride: int,
    row_stride: int,
    word_stride: int,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Quantizes to E4M3 with one scale per SIZE columns, where SIZE is 32 or 128.

    A 32-bit word holds the scales of 128 columns: four E8M0 bytes, or one float32.
    """
    pdl_wait(HOPPER)
    PER_WORD: tl.constexpr = 128 // SIZE
    group = tl.program_id(1) * (1024 // SIZE) + tl.arange(0, 1024 // SIZE)
    columns = group[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    x = load_row(_row(x_ptr, stride), columns, K, ACTIVATION)
    byte = scale_byte(tl.max(magnitude_bits(x), 1), True)
    _store_e4m3(_row(out_ptr, K), columns, x * inverse_scale(byte)[:, None], K, HOPPER)
    words = _row(scales_ptr, row_stride) + (group // PER_WORD).to(tl.int64) * word_stride
    tl.store(words + group % PER_WORD, byte if SIZE == 32 else scale_value(byte), group < K // SIZE)


def _empty_operand(rows: int, k: int, where: torch.device) -> Operand:
    values = torch.empty((rows, k), dtype=E4M3, device=where)
    return Operand(values, torch.empty((rows,), dtype=torch.float32, device=where))


def _warps(rows: int, width: int) -> int:
    """With few rows, latency dominates and more threads help. With many, wider loads do."""
    return min(16, max(1, width // (256 if rows <= 256 else 1024)))


def activated_width(x: Tensor, activation: Activation | None) -> int:
    return x.shape[1] // (2 if activation is not None and activation.gated else 1)


def normalize(x: Tensor, norm: Norm) -> Operand:
    """Applies RMSNorm to x [M, K], rounds to x's type, and quantizes with one scale per row.

    x must be as `prepare` requires, and the norm's tensors must be contiguous. Safe under CUDA
    graph capture.
    """
    rows, k = x.shape
    operand, width = _empty_operand(rows, k, x.device), power_of_two_above(k)
    launch(
        _normalize_kernel,
        (rows,),
        *(
            x,
            norm.residual,
            norm.weight,
            norm.out,
            *operand,
            x.stride(0),
            norm.epsilon,
            norm.offset,
        ),
        K=k,
        WIDTH=width,
        num_warps=_warps(rows, width),
    )
    return operand


def prepare(x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
    """Makes the GEMM operand from x [M, K], after `activation` if there is one.

    x is 16-bit with unit stride along K, and M > 0. For a gated activation it is [M, 2K]. "folded"
    gives E4M3 with one scale per row. "exact" rounds to MXFP8 and returns the values as bfloat16,
    which holds them exactly. "weight-only" keeps x's type. Safe under CUDA graph capture.
    """
    rows, k = len(x), activated_width(x, activation)
    if compute == "folded":
        operand = _empty_operand(rows, k, x.device)
        width, tail = power_of_two_above(k) if k <= _MAX_ROW_IN_REGISTERS else 4096, None
        if width > 8192 and k <= 12288:  # padding to 16,384 columns would lower occupancy
            width, tail = 8192, power_of_two_above(k - 8192)
        launch(
            _row_scaled_kernel,
            (rows,),
            *(x, *operand, x.stride(0)),
            K=k,
            ACTIVATION=activation,
            WIDTH=width,
            TAIL=tail,
            num_warps=_warps(rows, width),
        )
        return operand
    if compute == "weight-only" and activation is None:
        return Operand(x.contiguous(), None)
    dtype = torch.bfloat16 if compute == "exact" else x.dtype
    values = torch.empty((rows, k), dtype=dtype, device=x.device)
    launch(
        _sixteen_bit_kernel,
        (rows, ceil_div(k, 1024)),
        *(x, values, x.stride(0)),
        K=k,
        ACTIVATION=activation,
        ROUND_TO_MXFP8=compute == "exact",
        BLOCKS=1024 // 32,
    )
    return Operand(values, None)


def _scale_groups(
    x: Tensor, activation: Activation | None, scales: Tensor, *strides: int
) -> Tensor:
    rows, k = len(x), activated_width(x, activation)
    values = torch.empty((rows, k), dtype=E4M3, device=x.device)
    launch(
        _group_scaled_kernel,
        (rows, ceil_div(k, 1024)),
        *(x, values, scales, x.stride(0), *strides),
        K=k,
        ACTIVATION=activation,
        SIZE=BLOCK if scales.dtype == torch.uint8 else 128,
    )
    return values


def prepare_mxfp8(x: Tensor, activation: Activation | None) -> Operand:
    """Like `prepare`, but gives MXFP8: E4M3 values and E8M0 scale bytes [M, K / 32]."""
    blocks = activated_width(x, activation) // BLOCK
    scales = torch.empty((len(x), blocks), dtype=torch.uint8, device=x.device)
    return Operand(_scale_groups(x, activation, scales, blocks, 4), scales)


def empty_words(rows: int, k: int, dtype: torch.dtype, where: torch.device) -> Tensor:
    """Allocates scales [rows, K / 128] for TMA: column-major, each column padded to 16 bytes."""
    return torch.empty((k // 128, 4 * ceil_div(rows, 4)), dtype=dtype, device=where).t()[:rows]


def prepare_words(x: Tensor, compute: str, activation: Activation | None) -> Operand:
    """Like `prepare`, but gives E4M3 with scales laid out by `empty_words`, as DeepGEMM reads them.

    K must be a multiple of 128. Each word of scales covers 128 columns. It is four E8M0 bytes in an
    int32 for "exact", and one float32 power of two for "folded".
    """
    exact = compute == "exact"
    words = empty_words(
        len(x), activated_width(x, activation), torch.int32 if exact else torch.float32, x.device
    )
    scales, per_word = (words.t().unsqueeze(-1).view(torch.uint8), 4) if exact else (words, 1)
    values = _scale_groups(x, activation, scales, per_word, per_word * words.stride(1))
    return Operand(values, words)
