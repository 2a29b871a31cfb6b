"""Normalizes and rotates queries and keys, and stores keys and values, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxfp8_kernels.core.integers import ceil_div, power_of_two_above
from mxfp8_kernels.core.operands import KvSlots, Rotary
from mxfp8_kernels.triton.launch import launch, pdl_wait

_HEADS_PER_PROGRAM = 8


@triton.jit
def _gains(
    q_gain_ptr: tl.tensor,
    k_gain_ptr: tl.tensor,
    is_query: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    offset: float,
) -> tl.tensor:
    for_queries = tl.load(q_gain_ptr + columns, inside, 0.0)
    gains = tl.where(is_query, for_queries, tl.load(k_gain_ptr + columns, inside, 0.0))
    return gains.to(tl.float32) + offset


@triton.jit
def _rotate_kernel(
    qkv_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_gain_ptr: tl.tensor,
    k_gain_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    epsilon: float,
    offset: float,
    Q: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REST: tl.constexpr,
    HEADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes HEADS heads of one token, each as two rotated halves and the rest."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    is_query, is_value, exists = head < Q, head >= Q + KV, head < Q + 2 * KV
    half = tl.arange(0, PADDED_HALF)[None, :]
    in_half = half < HALF
    # These were written before the forward pass began, so their loads can overlap the qkv GEMM.
    angles = table_ptr + tl.load(positions_ptr + token).to(tl.int64) * (2 * HALF) + half
    cos = tl.load(angles, in_half, 0.0).to(tl.float32)
    sin = tl.load(angles + HALF, in_half, 0.0).to(tl.float32)
    source = qkv_ptr + (token * (Q + 2 * KV) + head) * SIZE
    slot = 0 if slots_ptr is None else tl.load(slots_ptr + token).to(tl.int64)
    if q_gain_ptr is not None:
        first_gain = _gains(q_gain_ptr, k_gain_ptr, is_query, half, in_half, offset)
        second_gain = _gains(q_gain_ptr, k_gain_ptr, is_query, HALF + half, in_half, offset)
    pdl_wait(HOPPER)

    first = tl.load(source + half, exists & in_half, 0.0)
    second = tl.load(source + HALF + half, exists & in_half, 0.0)
    x, y = first.to(tl.float32), second.to(tl.float32)
    squares = tl.sum(x * x + y * y, 1, keep_dims=True)
    if PADDED_REST is not None:
        rest = 2 * HALF + tl.arange(0, PADDED_REST)[None, :]
        in_rest = rest < SIZE
        third = tl.load(source + rest, exists & in_rest, 0.0)
        z = third.to(tl.float32)
        squares += tl.sum(z * z, 1, keep_dims=True)
    if q_gain_ptr is not None:
        inverse_rms = tl.rsqrt(squares / SIZE + epsilon)
        x, y = x * inverse_rms * first_gain, y * inverse_rms * second_gain
        if PADDED_REST is not None:
            z *= inverse_rms * _gains(q_gain_ptr, k_gain_ptr, is_query, rest, in_rest, offset)
            third = tl.where(is_value, third, z.to(third.dtype))
    first = tl.where(is_value, first, (x * cos - y * sin).to(first.dtype))
    second = tl.where(is_value, second, (y * cos + x * sin).to(first.dtype))

    tl.debug_barrier()  # several threads may read the keys that one of them overwrites
    is_key = (head >= Q) & (head < Q + KV)
    # Triton vectorizes a store only if all of it goes to one tensor.
    for place in tl.static_range(2 if slots_ptr is None else 4):
        if place == 0:
            target, own = queries_ptr + (token * Q + head) * SIZE, is_query
        elif place == 1:
            target, own = source, is_key
        elif place == 2:
            target, own = key_cache_ptr + (slot * KV + head - Q) * SIZE, is_key
        else:
            target, own = value_cache_ptr + (slot * KV + head - Q - KV) * SIZE, is_value & exists
        tl.store(target + half, first, own & in_half)
        tl.store(target + HALF + half, second, own & in_half)
        if PADDED_REST is not None:
            tl.store(target + rest, third, own & in_rest)


def rotate(
    qkv: Tensor, positions: Tensor, rotary: Rotary, cache: KvSlots | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`ops.rotary.rotate`. The keys are rotated in place, and the queries into a new tensor."""
    q, kv, half = rotary.query_heads, rotary.key_heads, rotary.table.shape[1] // 2
    tokens, size = qkv.shape[0], qkv.shape[1] // (q + 2 * kv)
    queries = torch.empty((tokens, q * size), dtype=qkv.dtype, device=qkv.device)
    launch(
        _rotate_kernel,
        (tokens, ceil_div(q + 2 * kv, _HEADS_PER_PROGRAM)),
        *(qkv, queries, positions, rotary.table, *(rotary.norms or (None, None))),
        *(*(cache or (None, None, None)), rotary.epsilon, rotary.offset),
        Q=q,
        KV=kv,
        SIZE=size,
        HALF=half,
        PADDED_HALF=power_of_two_above(half),
        PADDED_REST=power_of_two_above(size - 2 * half) if size > 2 * half else None,
        HEADS=_HEADS_PER_PROGRAM,
        num_warps=max(1, min(4, power_of_two_above(half) // 16)),
    )
    _, keys, values = qkv.split_with_sizes([q * size, kv * size, kv * size], 1)
    return queries, keys, values
