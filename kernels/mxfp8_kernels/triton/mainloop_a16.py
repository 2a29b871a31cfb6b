"""The inner loop for 16-bit activations and weights that `decoding` reads."""

import triton
import triton.language as tl

from mxfp8_kernels.triton.dequant import float_scales, load_weights


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    return values[:, None].broadcast_to(values.shape[0], TIMES).reshape(values.shape[0] * TIMES)


@triton.jit
def _sum(
    x_ptr: tl.tensor,
    x_rows: tl.tensor,
    x_inside: tl.tensor,
    w_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    w_rows: tl.tensor,
    start: int,
    LENGTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    W: tl.constexpr,
    PARTS: tl.constexpr,
    QUICK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Each step takes PARTS blocks of K. Every row on both sides then counts as that many rows, and
    only the products of like parts are kept.

    The weights go left, where they stay in registers. The loop's length is a constant: if it might
    be zero, Hopper's assembler would have each product wait for the one before.
    """
    N: tl.constexpr = w_rows.shape[0]
    M: tl.constexpr = x_rows.shape[0]
    if PARTS > 1:
        tl.static_assert(LENGTH % (PARTS * BLOCK_K) == 0)
        x_rows, x_inside = _repeated(x_rows, PARTS), _repeated(x_inside, PARTS)
        w_rows = _repeated(w_rows, PARTS)
    w_parts, x_parts = tl.arange(0, N * PARTS) % PARTS, tl.arange(0, M * PARTS) % PARTS
    ks = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + (x_rows * W.k + x_parts * BLOCK_K + start)[None, :] + ks[:, None]
    acc = tl.zeros((N * PARTS, M * PARTS), tl.float32)
    for k in tl.range(0, LENGTH, PARTS * BLOCK_K, num_stages=STAGES):
        present = x_inside[None, :]
        if W.k % BLOCK_K != 0:
            present = present & (ks < W.k - k)[:, None]
        x = tl.load(x_ptrs + k, present, 0.0)
        w = load_weights(
            w_ptr, scales_ptr, w_rows, w_parts, start + k, BLOCK_K, W, x.dtype, W.groups > 1, QUICK
        )
        if W.runs_of_four and W.bits < 16:  # one shuffle of K on both sides, which moves nothing
            ws = w.reshape(w.shape[0], BLOCK_K // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
            xs = x.reshape(BLOCK_K // 16, 2, 4, 2, x.shape[1]).permute(0, 2, 1, 3, 4)
            w, x = ws.reshape(w.shape), xs.reshape(x.shape)
        acc = tl.dot(w, x, acc)
    if PARTS > 1:
        acc = tl.where(w_parts[:, None] == x_parts[None, :], acc, 0.0)
        acc = tl.sum(tl.sum(acc.reshape(N, PARTS, M, PARTS), 3), 1)
    return acc


@triton.jit
def a16_mainloop(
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

    A product has at least 16 tokens. A tile of 8 fills them with two halves of BLOCK_K, so that it
    reads runs of memory twice as long from the same shared memory. K is then whole tiles too.
    """
    LENGTH: tl.constexpr = W.k if SPLIT is None else SPLIT
    PARTS: tl.constexpr = 2 if x_rows.shape[0] == 8 else 1
    QUICK: tl.constexpr = x_ptr.dtype.element_ty.is_bf16() if W.shrinkage > 0 else False
    w_rows = tl.where(w_inside, w_rows, 0)  # which spares the loop a mask
    acc = _sum(
        x_ptr, x_rows, x_inside, w_ptr, scales_ptr, w_rows, start,
        LENGTH, BLOCK_K // PARTS, W, PARTS, QUICK, None,
    )  # fmt: skip
    if QUICK:
        acc *= 1 << W.shrinkage
        # A scale that overflowed has spoilt its row for every token. No trained weight is that
        # large, so the loop for it is small instead of fast.
        if tl.min(tl.max((tl.abs(acc) < float("inf")).to(tl.int32), 1)) == 0:
            acc = _sum(
                x_ptr, x_rows, x_inside, w_ptr, scales_ptr, w_rows, start,
                LENGTH, 32, W, 1, False, 1,
            )  # fmt: skip
    if W.groups == 1:
        acc *= float_scales(tl.load(scales_ptr + w_rows))[:, None]
    return acc
