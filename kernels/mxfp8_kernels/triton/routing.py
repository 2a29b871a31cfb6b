"""Sorts token-expert pairs by expert, and combines the experts' outputs for each token.

Neither kernel uses atomics, so both are deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.core.operands import Routing
from mxfp8_kernels.triton.launch import launch, pdl_wait

_LINE = tl.constexpr(64)  # an L2 cache line, in 16-bit elements
_MAX_CACHED_BYTES = 64 << 20  # an H100 has already written most of a larger tensor back to DRAM


@triton.jit
def _load_ids(ids_ptr: tl.tensor, pair: tl.tensor, pairs: int, EXPERTS: tl.constexpr) -> tl.tensor:
    """Loads expert ids. An invalid id becomes EXPERTS, and a pair past the end EXPERTS + 1."""
    ids = tl.load(ids_ptr + pair, pair < pairs, 0)
    ids = tl.where((ids < 0) | (ids >= EXPERTS), EXPERTS, ids).to(tl.int32)
    return tl.where(pair < pairs, ids, EXPERTS + 1)


@triton.jit(do_not_specialize=["pairs"])
def _route_kernel(
    ids_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    pairs: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Each program serves one expert: it counts the pairs of lower experts, then places its own.

    One more program places the skipped pairs last.
    """
    pdl_wait(HOPPER)
    expert = tl.program_id(0)
    lower = tl.zeros((WIDTH,), tl.int32)
    for start in range(0, pairs, WIDTH):
        ids = _load_ids(ids_ptr, start + tl.arange(0, WIDTH), pairs, EXPERTS)
        lower += (ids < expert).to(tl.int32)
    end = tl.sum(lower)
    for start in range(0, pairs, WIDTH):
        pair = start + tl.arange(0, WIDTH)
        own = _load_ids(ids_ptr, pair, pairs, EXPERTS) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens_ptr + row, pair // TOP_K, own)
        tl.store(rows_ptr + pair, tl.where(expert < EXPERTS, row, -1), own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends_ptr + expert, end, expert < EXPERTS)


def route(topk_ids: Tensor, experts: int) -> Routing:
    """Sorts the pairs of topk_ids, which is int32 or int64 [T, top_k], contiguous, with T > 0.

    Safe under CUDA graph capture.
    """
    pairs, where = topk_ids.numel(), topk_ids.device
    routing = Routing(
        experts,
        torch.empty((experts,), dtype=torch.int32, device=where),
        torch.empty((pairs,), dtype=torch.int32, device=where),
        torch.empty(topk_ids.shape, dtype=torch.int32, device=where),
    )
    width, warps = (256, 2) if pairs <= 256 else (1024, 8) if pairs <= 2048 else (4096, 16)
    launch(
        _route_kernel,
        (experts + 1,),
        *(topk_ids, routing.ends, routing.tokens, routing.rows, pairs),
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
    """Discards WIDTH columns of a token's rows from L2, so they are never written to DRAM."""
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
    pdl_wait(HOPPER)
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
        else:  # unsorted routing: the row is known, so the two loads are independent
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
    """out[t] = scale * the sum over j of weights[t, j] * y[the row of pair (t, j)].

    The sum is in float32, in order of j, and skipped pairs add nothing. All tensors are contiguous
    and T > 0. y's contents are undefined afterwards. Safe under CUDA graph capture.
    """
    (tokens, top_k), n = weights.shape, y.shape[1]
    out = torch.empty((tokens, n), dtype=y.dtype, device=y.device)
    width = min(1024, power_of_two_above(n))
    whole_lines = n % _LINE.value == 0 and y.storage_offset() == 0
    launch(
        _combine_kernel,
        (tokens, ceil_div(n, width)),
        *(y, routing.rows, routing.ids, weights, out, scale, int(y.nbytes <= _MAX_CACHED_BYTES)),
        N=n,
        EXPERTS=routing.experts,
        TOP_K=top_k,
        PADDED_TOP_K=power_of_two_above(top_k),
        WIDTH=width,
        DISCARDS=routing.ids is None and whole_lines and device.describe(y.device).sm == 90,
    )
    return out
