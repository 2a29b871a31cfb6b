"""Sorts tokens by expert, and sums the experts' results again. No atomics, so both repeat."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.core.operands import Routing
from mxfp8_kernels.triton.launch import await_inputs, launch

_LINE = tl.constexpr(64)  # of L2, in 16-bit elements
_MOST_CACHED_BYTES = 64 << 20  # past this, an H100 has written most of a result back already


@triton.jit
def _load_ids(ids_ptr: tl.tensor, slot: tl.tensor, slots: int, EXPERTS: tl.constexpr) -> tl.tensor:
    """Skipped slots become expert EXPERTS, and slots past the end belong to none."""
    ids = tl.load(ids_ptr + slot, slot < slots, 0)
    ids = tl.where((ids < 0) | (ids >= EXPERTS), EXPERTS, ids).to(tl.int32)
    return tl.where(slot < slots, ids, EXPERTS + 1)


@triton.jit(do_not_specialize=["slots"])
def _route_kernel(
    ids_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    slots: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program per expert counts the slots of lower experts, then places its own."""
    await_inputs(HOPPER)
    expert = tl.program_id(0)
    lower = tl.zeros((WIDTH,), tl.int32)
    for start in range(0, slots, WIDTH):
        ids = _load_ids(ids_ptr, start + tl.arange(0, WIDTH), slots, EXPERTS)
        lower += (ids < expert).to(tl.int32)
    end = tl.sum(lower)
    for start in range(0, slots, WIDTH):
        slot = start + tl.arange(0, WIDTH)
        own = _load_ids(ids_ptr, slot, slots, EXPERTS) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens_ptr + row, slot // TOP_K, own)
        tl.store(rows_ptr + slot, tl.where(expert < EXPERTS, row, -1), own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends_ptr + expert, end, expert < EXPERTS)


def route(topk_ids: Tensor, experts: int) -> Routing:
    """topk_ids is int32 or int64 [T, top_k], contiguous, T > 0. Safe under CUDA graph capture."""
    slots, where = topk_ids.numel(), topk_ids.device
    routing = Routing(
        experts,
        torch.empty((experts,), dtype=torch.int32, device=where),
        torch.empty((slots,), dtype=torch.int32, device=where),
        torch.empty(topk_ids.shape, dtype=torch.int32, device=where),
    )
    width, warps = (256, 2) if slots <= 256 else (1024, 8) if slots <= 2048 else (4096, 16)
    launch(
        _route_kernel,
        (experts + 1,),
        *(topk_ids, routing.ends, routing.tokens, routing.rows, slots),
        EXPERTS=experts,
        TOP_K=topk_ids.shape[1],
        WIDTH=width,
        num_warps=warps,
    )
    return routing


@triton.jit
def _discard_rows(
    y_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Has L2 drop those rows' columns from `first` on, so that it never writes them to memory."""
    LINES: tl.constexpr = WIDTH // _LINE
    line = tl.arange(0, PADDED_TOP_K * LINES)
    rows = tl.load(rows_ptr + line // LINES, line < TOP_K * LINES, -1).to(tl.int64)
    columns = first + line % LINES * _LINE
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p discard.global.L2 [$1], 128; mov.b32 $0, 0; }",
        "=r,l,r",
        [y_ptr + rows * N + columns, ((rows >= 0) & (columns < N)).to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["in_cache"])
def _combine_kernel(
    y_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: float,
    in_cache: int,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DISCARDS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    await_inputs(HOPPER)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = token * TOP_K + choice
        weight = tl.load(weights_ptr + row).to(tl.float32)
        if ids_ptr is None:
            row = tl.load(rows_ptr + row).to(tl.int64)
            kept = row >= 0
            inside = kept & (columns < N)
            y = tl.load(y_ptr + row * N + columns, inside, 0.0, eviction_policy="evict_first")
        else:  # neither load waits for the other
            y = tl.load(y_ptr + row * N + columns, columns < N, 0.0)
            expert = tl.load(ids_ptr + row)
            kept = (expert >= 0) & (expert < EXPERTS)
        total = tl.where(kept, tl.fma(weight, y.to(tl.float32), total), total)
    tl.store(out_ptr + token * N + columns, total * scale, columns < N)
    if DISCARDS:  # noqa: SIM102
        if in_cache:
            tl.debug_barrier()  # every thread has read its part
            first = tl.program_id(1) * WIDTH
            _discard_rows(y_ptr, rows_ptr + token * TOP_K, first, N, TOP_K, PADDED_TOP_K, WIDTH)


def combine(y: Tensor, routing: Routing, weights: Tensor, scale: float) -> Tensor:
    """out[t] = scale * sum over j of weights[t, j] * y[that slot's row], in float32, in order of j.

    Skipped slots add nothing. All contiguous, T > 0, and y holds anything afterwards. Safe under
    CUDA graph capture.
    """
    (tokens, top_k), n = weights.shape, y.shape[1]
    out = torch.empty((tokens, n), dtype=y.dtype, device=y.device)
    width = min(1024, power_of_two_above(n))
    whole_lines = n % _LINE.value == 0 and y.storage_offset() == 0
    launch(
        _combine_kernel,
        (tokens, ceil_div(n, width)),
        *(y, routing.rows, routing.ids, weights, out, scale, int(y.nbytes <= _MOST_CACHED_BYTES)),
        N=n,
        EXPERTS=routing.experts,
        TOP_K=top_k,
        PADDED_TOP_K=power_of_two_above(top_k),
        WIDTH=width,
        DISCARDS=routing.ids is None and whole_lines and device.describe(y.device).sm == 90,
    )
    return out
