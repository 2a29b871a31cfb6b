"""The GEMM main loop for 16-bit activations and weights that `dequant` loads."""

import triton
import triton.language as tl

from mxfp8_kernels.triton.dequant import float_scales, load_weights


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    return values[:, None].broadcast_to(values.shape[0], TIMES).reshape(values.shape[0] * TIMES)


@triton.jit
def _accumulate(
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
    FAST: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Accumulates w @ x.T over LENGTH columns from `start`, PARTS blocks of K per step.

    With PARTS > 1, each row of both operands becomes PARTS rows, one for each block. Only the
    results in which both rows come from the same block are kept, and they are added at the end.

    The weights are the left operand, which the MMA can read from registers. LENGTH is a constant
    because, if the loop might run zero times, ptxas would serialize the WGMMAs on Hopper.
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
            w_ptr, scales_ptr, w_rows, w_parts, start + k, BLOCK_K, W, x.dtype, W.groups > 1, FAST
        )
        # Permute K alike in both operands, so that no data has to move between threads.
        if W.runs_of_four and W.bits < 16:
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
    """One tile of w @ x.T, over all of K or over SPLIT columns from `start`.

    SPLIT is a multiple of BLOCK_K. `tl.dot` needs at least 16 tokens, so a tile of 8 tokens fills
    the 16 with the two halves of BLOCK_K. For the same shared memory, it then reads contiguous runs
    that are twice as long. BLOCK_K must divide K in that case.
    """
    LENGTH: tl.constexpr = W.k if SPLIT is None else SPLIT
    PARTS: tl.constexpr = 2 if x_rows.shape[0] == 8 else 1
    FAST: tl.constexpr = x_ptr.dtype.element_ty.is_bf16() if W.downscale_log2 > 0 else False
    w_rows = tl.where(w_inside, w_rows, 0)  # out-of-range rows read row 0, so need no mask
    acc = _accumulate(
        x_ptr, x_rows, x_inside, w_ptr, scales_ptr, w_rows, start,
        LENGTH, BLOCK_K // PARTS, W, PARTS, FAST, None,
    )  # fmt: skip
    if FAST:
        acc *= 1 << W.downscale_log2
        # A scale that overflows in the fast path makes its weight row Inf or NaN for every token,
        # and the tile is then computed again. Trained weights are never that large, so this
        # fallback is built for small code and not for speed.
        if tl.min(tl.max((tl.abs(acc) < float("inf")).to(tl.int32), 1)) == 0:
            acc = _accumulate(
                x_ptr, x_rows, x_inside, w_ptr, scales_ptr, w_rows, start,
                LENGTH, 32, W, 1, False, 1,
            )  # fmt: skip
    if W.groups == 1:
        acc *= float_scales(tl.load(scales_ptr + w_rows))[:, None]
    return acc
