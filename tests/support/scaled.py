"""Operands of the grouped GEMMs built from CUTLASS's collectives, with their results in float64."""

import torch

from mxfp8_kernels import per_token_group_quant, quantize
from mxfp8_kernels.core.operands import Operand
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import E4M3
from support.numerics import activations, decode, grouped_matmul, randn, weights

EDGES = [0, 1, 257, 2049, 0, 3, 128, 129]


def ends_of(counts, device="cpu"):
    return torch.tensor(counts, device=device).cumsum(0).int()


def swizzled(scales):
    """Scales [E, N, K/32] by the published formula for the offset of row r and column c."""
    experts, rows, columns = scales.shape
    bands, atoms = -(-rows // 128), -(-columns // 4)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    offsets = ((r // 128) * atoms + c // 4) * 512 + (r % 32) * 16 + ((r % 128) // 32) * 4 + c % 4
    flat = scales.new_zeros((experts, bands * atoms * 512))
    flat[:, offsets.flatten().to(scales.device)] = scales.flatten(1)
    return flat.view(experts, bands, atoms, 32, 4, 4)


def block_scaled_case(counts, n, k, gathered, device="cpu"):
    """x, the weight, ends, gather, and the result. Five more rows belong to no expert."""
    rows = sum(counts)
    x = quantize(activations(97 if gathered else rows + 5, k, torch.bfloat16, device=device))
    w = quantize(weights(len(counts), n, k, device=device))
    gather = None
    if gathered:
        gather = (randn(rows + 5, device=device).argsort() % 97).int()
        gather[rows:] = -(1 << 30)
    sorted_x = decode(x)[gather[:rows] if gathered else slice(rows)]
    packed = PackedTensor(w.data, swizzled(w.scales), "exact", "cutlass")
    want = grouped_matmul(sorted_x, decode(w), counts)
    return Operand(x.data, x.scales), packed, ends_of(counts, device), gather, want


def blockwise_case(counts, n, k, device="cpu", column_major=False, spare=0):
    """x and the weight, each as values and scales, and the result."""
    rows, blocks = sum(counts), (len(counts), -(-n // 128), k // 128)
    spread = randn(rows + spare, k // 128, seed=4, device=device).exp2().repeat_interleave(128, 1)
    x = (activations(rows + spare, k, torch.float32, device=device) * spread).bfloat16()
    values, scales = per_token_group_quant(x, 128, column_major)
    w = randn(len(counts), n, k, seed=1, device=device).mul_(64).to(E4M3)
    w_scales = randn(*blocks, seed=2, device=device).exp2() / (64 * k**0.5)
    want = grouped_matmul(
        (values.double() * scales.repeat_interleave(128, 1))[:rows],
        w.double() * w_scales.repeat_interleave(128, 1)[:, :n].repeat_interleave(128, 2),
        counts,
    )
    return (values, scales), (w, w_scales), want
