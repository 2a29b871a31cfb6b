"""The MXFP8 x MXFP8 main loop for Blackwell's block-scaled tensor cores. Hopper emulates it."""

import triton
import triton.language as tl


@triton.jit
def block_scaled_mainloop(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    x_rows: tl.tensor,
    x_inside: tl.tensor,
    w_ptr: tl.tensor,
    w_tiles_ptr: tl.tensor,
    w_rows: tl.tensor,
    w_inside: tl.tensor,
    start: int,
    SPLIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """One tile of w @ x.T, over all of K or over SPLIT columns from `start`.

    SPLIT is a multiple of BLOCK_K. The weights are the MMA operand that must have 128 rows, so a
    small batch is padded only to 16 tokens. Their scales are one 128-row band of
    `layouts.Swizzled`, starting at `w_tiles_ptr`. x's scales are row-major.
    """
    tl.static_assert(w_rows.shape[0] == 128)
    TILES: tl.constexpr = BLOCK_K // 128
    ks, blocks = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_K // 32)
    tiled = tl.arange(0, 512 * TILES)
    # Out-of-range rows read row 0 instead, so the loop needs no row masks.
    x_rows, w_rows = tl.where(x_inside, x_rows, 0), tl.where(w_inside, w_rows, 0)
    x_ptrs = x_ptr + (x_rows * K + start)[None, :] + ks[:, None]
    w_ptrs = w_ptr + (w_rows * K + start)[:, None] + ks[None, :]
    x_scale_ptrs = x_scales_ptr + (x_rows * (K // 32) + start // 32)[:, None] + blocks[None, :]
    w_scale_ptrs = w_tiles_ptr + 4 * start + tiled.reshape(1, TILES, 32, 4, 4)
    acc = tl.zeros((128, x_rows.shape[0]), tl.float32)
    for k in range(0, K if SPLIT is None else SPLIT, BLOCK_K):
        if K % BLOCK_K == 0:
            x, w = tl.load(x_ptrs), tl.load(w_ptrs)
            x_scales, w_scales = tl.load(x_scale_ptrs), tl.load(w_scale_ptrs)
        else:
            tl.static_assert(TILES == 1)  # the weight's scales are padded to one whole tile
            x = tl.load(x_ptrs, (ks < K - k)[:, None], 0.0)
            w = tl.load(w_ptrs, (ks < K - k)[None, :], 0.0)
            x_scales = tl.load(x_scale_ptrs, (blocks < (K - k) // 32)[None, :], 0)
            w_scales = tl.load(w_scale_ptrs)
        w_scales = w_scales.permute(0, 3, 2, 1, 4).reshape(128, BLOCK_K // 32)
        acc = tl.dot_scaled(w, w_scales, "e4m3", x, x_scales, "e4m3", acc)
        x_ptrs += BLOCK_K
        w_ptrs += BLOCK_K
        x_scale_ptrs += BLOCK_K // 32
        w_scale_ptrs += 512 * TILES
    return acc
