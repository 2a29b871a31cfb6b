"""Moves rows between the masked layout and the sorted one, and quantizes them on the way.

The masked layout is [experts, capacity, K], in which only each expert's first rows are real. In the
sorted layout [rows, K] those follow one another, as `Routing.ends` says. No padding is touched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core.integers import power_of_two_above
from mxfp8_kernels.core.operands import Activation, Operand
from mxfp8_kernels.formats import E4M3
from mxfp8_kernels.triton.activations import activated_width, load_row, quantize_row
from mxfp8_kernels.triton.launch import launch, pdl_wait

_MAX_PROGRAMS = 512  # the host cannot know how many rows are real, so each program loops
_MAX_WIDTH = 8192


@triton.jit
def _masked_rows_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    capacity: int,
    stride: int,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FROM_MASKED: tl.constexpr,
    TO_MASKED: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    ends = tl.load(ends_ptr + tl.minimum(tl.arange(0, PADDED_EXPERTS), EXPERTS - 1))
    columns = tl.arange(0, WIDTH)
    for index in range(tl.program_id(0), tl.max(ends), tl.num_programs(0)):
        row, is_before = tl.cast(index, tl.int64), ends <= index
        expert = tl.sum(is_before.to(tl.int64))
        masked = expert * capacity + row - tl.max(tl.where(is_before, ends, 0))
        source = x_ptr + (masked if FROM_MASKED else row) * stride
        target = out_ptr + (masked if TO_MASKED else row) * K
        if scales_ptr is not None:
            quantize_row(source, target, scales_ptr + row, K, ACTIVATION, WIDTH, None, HOPPER)
        else:
            for start in tl.static_range(0, K, WIDTH):
                x = load_row(source, start + columns, K, ACTIVATION)
                tl.store(target + start + columns, x, start + columns < K)


@triton.jit
def _ends_kernel(
    counts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    each = tl.arange(0, PADDED_EXPERTS)
    counts = tl.load(counts_ptr + each, each < EXPERTS, 0).to(tl.int32)
    tl.store(ends_ptr + each, tl.cumsum(counts, 0), each < EXPERTS)


def ends_of(counts: Tensor) -> Tensor:
    """The running totals in int32. Unlike torch's, this launch overlaps its neighbours."""
    ends, experts = torch.empty_like(counts, dtype=torch.int32), len(counts)
    sizes = {"EXPERTS": experts, "PADDED_EXPERTS": power_of_two_above(experts)}
    launch(_ends_kernel, (1,), counts, ends, **sizes, num_warps=1)
    return ends


def _move(x: Tensor, out: Operand, ends: Tensor, activation: Activation | None) -> None:
    values = out.values
    masked, rows = (values, len(x)) if values.ndim == 3 else (x, len(values))
    width = min(_MAX_WIDTH, power_of_two_above(values.shape[-1]))
    launch(
        _masked_rows_kernel,
        (min(rows, _MAX_PROGRAMS),),
        *(x, *out, ends, masked.shape[-2], x.shape[-1]),
        K=values.shape[-1],
        ACTIVATION=activation,
        FROM_MASKED=x.ndim == 3,
        TO_MASKED=values.ndim == 3,
        EXPERTS=len(ends),
        PADDED_EXPERTS=power_of_two_above(len(ends)),
        WIDTH=width,
        num_warps=min(16, max(1, width // 512)),
    )


def prepare_masked(
    x: Tensor, ends: Tensor, rows: int, quantizes: bool, activation: Activation | None = None
) -> Operand:
    """The real rows of x, masked or sorted, as `prepare` gives them, in `rows` sorted rows.

    With `quantizes` the operand is for folded compute, and otherwise for weight-only. x is
    contiguous. Safe under CUDA graph capture.
    """
    k = activated_width(x.flatten(0, -2), activation)
    values = torch.empty((rows, k), dtype=E4M3 if quantizes else x.dtype, device=x.device)
    scales = torch.empty((rows,), dtype=torch.float32, device=x.device) if quantizes else None
    _move(x, operand := Operand(values, scales), ends, activation)
    return operand


def to_masked(y: Tensor, ends: Tensor, capacity: int) -> Tensor:
    """Sorted rows y in the masked layout, whose padding is left unwritten."""
    out = torch.empty((len(ends), capacity, y.shape[1]), dtype=y.dtype, device=y.device)
    _move(y, Operand(out, None), ends, None)
    return out
