"""Pads and unpads routed rows for DeepGEMM, which needs each expert to start on a tile boundary."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.core.operands import Operand, Projection, Routing
from mxfp8_kernels.triton.activations import empty_words
from mxfp8_kernels.triton.grouped import find_tile, most_tiles
from mxfp8_kernels.triton.launch import launch, pdl_wait

_ROWS, _WIDTH = 8, 512


class Padded(NamedTuple):
    operand: Operand  # the padding rows are uninitialized
    experts: Tensor  # int32: each padded row's expert, or -1 for padding
    rows: Tensor  # int32: each padded row's index before padding; meaningless for padding


@triton.jit(do_not_specialize=["word_stride", "padded_rows"])
def _pad_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    gather_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_words_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    word_stride: int,
    padded_rows: int,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    top = tl.program_id(0).to(tl.int64) * ROWS
    places = top + tl.arange(0, ROWS)
    expert, first = find_tile(ends_ptr, top // HEIGHT, EXPERTS, PADDED_EXPERTS, HEIGHT)
    rows = first + places % HEIGHT
    inside = rows < tl.load(ends_ptr + expert, expert >= 0, 0)
    tl.store(experts_ptr + places, tl.where(inside, expert, -1))
    tl.store(rows_ptr + places, rows)
    if gather_ptr is not None:
        rows = tl.load(gather_ptr + rows, inside, 0).to(tl.int64)
    for start in range(0, K, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        kept = inside[:, None] & (columns < K)[None, :]
        x = tl.load(x_ptr + rows[:, None] * K + columns[None, :], kept)
        tl.store(out_ptr + places[:, None] * K + columns[None, :], x, kept)
        words = (start // 128 + tl.arange(0, WIDTH // 128)).to(tl.int64)[None, :]
        kept = inside[:, None] & (words < K // 128)
        scales = tl.load(words_ptr + rows[:, None] + words * word_stride, kept)
        tl.store(out_words_ptr + places[:, None] + words * padded_rows, scales, kept)


def pad(x: Operand, projection: Projection, routing: Routing, height: int) -> Padded:
    """Copies x's rows so that each expert starts at a multiple of `height`, itself a multiple of 8.

    x's scales must be laid out by `empty_words`, and the routing must be sorted. The output is
    sized for the worst routing, so this is safe under CUDA graph capture.
    """
    (values, words), where = x, x.values.device
    assert words is not None and height % _ROWS == 0
    rows, k = projection.result_shape(values, routing)[0], values.shape[1]
    count = height * most_tiles(rows, routing.experts, height)
    out = torch.empty((count, k), dtype=values.dtype, device=where)
    out_words = empty_words(count, k, words.dtype, where)
    indices = [torch.empty((count,), dtype=torch.int32, device=where) for _ in range(2)]
    gather = routing.tokens if projection.place == "first" else None
    launch(
        _pad_kernel,
        (count // _ROWS,),
        *(values.view(torch.uint8), words, routing.ends, gather),
        *(out.view(torch.uint8), out_words, *indices, words.stride(1), count),
        K=k,
        EXPERTS=routing.experts,
        PADDED_EXPERTS=power_of_two_above(routing.experts),
        HEIGHT=height,
        ROWS=_ROWS,
        WIDTH=_WIDTH,
    )
    return Padded(Operand(out, out_words), *indices)


@triton.jit
def _unpad_kernel(
    y_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    pdl_wait(HOPPER)
    places = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    experts = tl.load(experts_ptr + places).to(tl.int64)
    kept = (experts >= 0) & (columns < N)
    y = tl.load(y_ptr + places * N + columns, kept).to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + experts * N + columns, kept)
    tl.store(out_ptr + tl.load(rows_ptr + places).to(tl.int64) * N + columns, y, kept)


def unpad(y: Tensor, padded: Padded, bias: Tensor | None, out: Tensor) -> Tensor:
    """Copies y to `out` without the padding rows, and adds the float32 bias [experts, N] if any."""
    launch(
        _unpad_kernel,
        (len(y) // _ROWS, ceil_div(y.shape[1], _WIDTH)),
        *(y, padded.experts, padded.rows, bias, out),
        N=y.shape[1],
        ROWS=_ROWS,
        WIDTH=_WIDTH,
    )
    return out
