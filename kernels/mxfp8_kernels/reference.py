"""Every operation in plain torch. This is the definition that the GPU kernels must match."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels.core.layouts import TILE, Rows
from mxfp8_kernels.core.operands import Activation, Norm, Projection, Rotary, Routing, TopK
from mxfp8_kernels.core.packed import PackedTensor, as_factors, dequantize_rows, read_rows
from mxfp8_kernels.formats import (
    BLOCK,
    E4M3,
    E4M3_MAX,
    E4M3_NAN,
    E8M0_NAN,
    MIN_GROUP_AMAX,
    NEGLIGIBLE_WEIGHT,
    FoldedTensor,
    MXTensor,
    decode_scales,
)

# `matmul` dequantizes this many weights at a time, so that the float32 copy stays in the CPU's
# cache.
_DEQUANTIZE_CHUNK = 1 << 18


def _scale_bytes(amax: Tensor, rounding: str) -> Tensor:
    """The E8M0 scale of each amax, or the NaN byte if it is not finite.

    With amax = m * 2^p and 1 <= m < 2, "floor" gives the scale 2^(p - 8). "rceil" doubles that if m
    > 1.75, where amax would otherwise exceed E4M3's largest value, 1.75 * 2^8.
    """
    bits = amax.view(torch.int32)
    exponent = (bits >> 23) - 8
    if rounding == "rceil":
        exponent += (bits & 0x7F_FFFF) > 0x60_0000
    return exponent.clamp_(min=0).masked_fill_(~amax.isfinite(), E8M0_NAN).to(torch.uint8)


def _to_e4m3(values: Tensor) -> Tensor:
    """Saturates and rounds to nearest even. Every NaN becomes the same byte, whatever its sign."""
    data = values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return data.view(torch.uint8).masked_fill_(values.isnan(), E4M3_NAN).view(E4M3)


def _quantize_last_dim(x: Tensor, rounding: str) -> tuple[Tensor, Tensor]:
    x = x.float()
    scales = _scale_bytes(x.abs().amax(-1), rounding)
    return _to_e4m3(x / decode_scales(scales).unsqueeze(-1)), scales


def quantize(x: Tensor, rounding: str = "rceil") -> MXTensor:
    data, scales = _quantize_last_dim(x.unflatten(-1, (x.shape[-1] // BLOCK, BLOCK)), rounding)
    return MXTensor(data.flatten(-2), scales)


def quantize_rows(x: Tensor) -> FoldedTensor:
    """Quantizes each row with one scale: the smallest power of two that avoids saturation."""
    data, scales = _quantize_last_dim(x, "rceil")
    return FoldedTensor(data, decode_scales(scales))


def fold(q: MXTensor) -> FoldedTensor:
    """Requantizes MXFP8 from one scale per block of 32 to one scale per row."""
    return quantize_rows(q.dequantize())


def fold_blocks(q: MXTensor) -> Rows:
    """Requantizes q [N, K] with one power-of-two scale per block of 128 x 128.

    The scales are [N, K / 128]: each is repeated for every row of its block.
    """
    n, k = q.shape
    blocks = F.pad(q.dequantize(), (0, 0, 0, -n % TILE)).view(-1, TILE, k // TILE, TILE)
    scales = decode_scales(_scale_bytes(blocks.abs().amax((1, 3), keepdim=True), "rceil"))
    data = _to_e4m3(blocks.div_(scales)).view(-1, k)
    return Rows(data[:n], scales.expand(-1, TILE, -1, 1).flatten(0, 1)[:n, :, 0])


def block_errors(values: Tensor, changed: Tensor) -> Tensor:
    """Compares two matrices in blocks of 32 columns, and returns [rows, 2].

    Each row gets the sum of its blocks' squared relative errors, and the number of blocks in that
    sum. Blocks of negligible weights are left out.
    """
    values, changed = (x.unflatten(1, (-1, BLOCK)) for x in (values, changed))
    largest = values.abs().amax(-1, keepdim=True)  # divided out, so no square overflows
    errors = (changed - values).div_(largest).square_().sum(-1)
    errors /= (values / largest).square_().sum(-1)
    counts = largest[..., 0] >= NEGLIGIBLE_WEIGHT
    return torch.stack([errors.where(counts, 0.0).sum(1), counts.float().sum(1)], 1)


def folding_errors(q: MXTensor) -> Tensor:
    """The `block_errors` that `fold` causes in q."""
    values = q.dequantize()
    return block_errors(values, quantize_rows(values).dequantize())


def quantize_groups(x: Tensor, group_size: int, ue8m0: bool) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (x.shape[-1] // group_size, group_size))
    amax = groups.abs().amax(-1).clamp_(min=MIN_GROUP_AMAX)
    if ue8m0:
        scales = decode_scales(_scale_bytes(amax, "rceil"))
    else:
        # The divisor is a tensor, because on CUDA torch replaces division by a scalar with an
        # inexact multiplication by its reciprocal.
        scales = amax / torch.full_like(amax, E4M3_MAX)
        scales.masked_fill_(~amax.isfinite(), torch.nan)
    return _to_e4m3(groups / scales.unsqueeze(-1)).flatten(-2), scales


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Applies the activation in float32. Gate and up lie along x's last dimension."""
    gate = up = x.float()
    if activation.gated:
        gate, up = (up[..., ::2], up[..., 1::2]) if activation.interleaved else up.chunk(2, dim=-1)
    gate = gate.clamp(max=activation.gate_limit)
    if activation.function == "silu":
        y = F.silu(gate) if activation.alpha == 1 else gate * (activation.alpha * gate).sigmoid()
    elif activation.function == "relu2":
        y = gate.relu().square()
    else:
        y = F.gelu(gate, approximate="none" if activation.function == "gelu" else "tanh")
    y = y.clamp_(max=activation.result_limit)
    if activation.gated:
        y *= up.clamp(-activation.up_limit, activation.up_limit).add_(activation.up_offset)
    return y


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """RMSNorm in float32, rounded once to x's type. Writes `norm.residual` and `norm.out`."""
    total = x.float()
    if norm.residual is not None:
        total = total + norm.residual
        norm.residual.copy_(total)
    inverse_rms = total.square().mean(-1, keepdim=True).add_(norm.epsilon).rsqrt_()
    y = (total * inverse_rms * (norm.weight.float() + norm.offset)).to(x.dtype)
    return y if norm.out is None else norm.out.copy_(y)


def round_activations(x: Tensor, compute: str, dtype: torch.dtype) -> Tensor:
    """The float32 values that a GEMM in this mode multiplies, for a model of type `dtype`."""
    if compute == "exact":
        return quantize(x).dequantize()
    if compute == "folded":
        return quantize_rows(x).dequantize()
    return x.to(dtype).float()


def _dequantize_over_256(rows: Rows) -> Tensor:
    """The dequantized rows divided by 256, in float32. E4M3 elements must be finite.

    Shifting E4M3's bits into a float16 gives the value over 256, and is faster than torch's cast.
    """
    data, scales = rows
    if data.dtype != E4M3:
        return dequantize_rows(rows).div_(256.0)
    bits = data.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    values = bits.view(torch.float16).float()
    values.view(*scales.shape, -1).mul_(as_factors(scales)[..., None])
    return values


def matmul(x: Tensor, weight: PackedTensor, expert: int = 0) -> Tensor:
    """x [M, K] times the transpose of the weight, or of one expert's, all in float32."""
    n, k = weight.shape[-2:]
    step, out = max(16, _DEQUANTIZE_CHUNK // k), x.new_empty(x.shape[0], n)
    for start in range(0, n, step):
        place = slice(expert * n + start, expert * n + min(start + step, n))
        out[:, start : start + step] = F.linear(x, _dequantize_over_256(read_rows(weight, place)))
    return out.mul_(256.0)


def _groups(routing: Routing) -> list[tuple[int, slice]]:
    """Pairs of an expert and a slice of the rows that are routed to it. An expert may repeat."""
    if routing.ids is not None:
        ids = enumerate(routing.ids.flatten().tolist())
        return [(e, slice(row, row + 1)) for row, e in ids if 0 <= e < routing.experts]
    assert routing.ends is not None
    spans = enumerate(pairwise([0, *routing.ends.tolist()]))
    return [(e, slice(start, end)) for e, (start, end) in spans if end > start]


def grouped_matmul(x: Tensor, projection: Projection, routing: Routing) -> Tensor:
    """Each row times its expert's weight, in float32. Rows without an expert are zero."""
    weight, bias, place, activation = projection
    if place == "first":
        ids = routing.ids
        x = x[routing.tokens] if ids is None else x.repeat_interleave(ids.shape[1], 0)
    out = x.new_zeros(x.shape[0], weight.shape[1])
    for expert, rows in _groups(routing):
        out[rows] = matmul(x[rows], weight, expert)
        if bias is not None:
            out[rows] += bias[expert]
    return out if activation is None else activate(out, activation)


def top_experts(logits: Tensor, top_k: TopK) -> tuple[Tensor, Tensor]:
    """Float32 weights and int32 ids, the best expert first. Of equal scores the lower id wins."""

    def best(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[..., :count]

    keys = logits.float()
    scores = keys.sigmoid() if top_k.sigmoid else keys.softmax(-1)
    if top_k.sigmoid:
        keys = scores if top_k.bias is None else scores + top_k.bias
    if top_k.groups > 1:
        groups = keys.unflatten(1, (top_k.groups, -1))
        chosen = best(groups.topk(2).values.sum(-1), top_k.top_groups)
        others = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, chosen, False)
        keys = groups.masked_fill(others[..., None], -torch.inf).flatten(1)
    ids = best(keys, top_k.k)
    weights = scores.gather(1, ids)
    if top_k.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    weights = F.pad(weights * top_k.scale, (0, top_k.shared_experts), value=top_k.shared_weight)
    shared = logits.shape[1] + torch.arange(top_k.shared_experts, device=ids.device)
    return weights, torch.cat([ids, shared.expand(len(ids), -1)], 1).int()


def rotate(qkv: Tensor, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [tokens, heads * size], computed in float32 and rounded once."""
    counts = [rotary.query_heads, rotary.key_heads, rotary.key_heads]
    q, k, v = qkv.unflatten(1, (sum(counts), -1)).split_with_sizes(counts, 1)
    cos, sin = rotary.table[positions, None].float().chunk(2, -1)

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        x, half = x.float(), cos.shape[-1]
        x = x if weight is None else rms_norm(x, Norm(weight, rotary.epsilon, offset=rotary.offset))
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        parts = [first * cos - second * sin, second * cos + first * sin, rest]
        return torch.cat(parts, -1).flatten(1).to(qkv.dtype)

    q_weight, k_weight = rotary.norms or (None, None)
    return rotated(q, q_weight), rotated(k, k_weight), v.flatten(1)


def route(topk_ids: Tensor, experts: int) -> Routing:
    """Sorts the token-expert pairs by expert, stably. Pairs with an invalid id go last."""
    ids = topk_ids.flatten()
    skipped = (ids < 0) | (ids >= experts)
    ids = ids.masked_fill(skipped, experts)
    pairs = ids.argsort(stable=True)
    ends = ids.bincount(minlength=experts)[:experts].cumsum(0)
    rows = pairs.argsort().masked_fill_(skipped, -1).view(topk_ids.shape)
    return Routing(experts, ends.int(), (pairs // topk_ids.shape[1]).int(), rows.int())


def combine(y: Tensor, routing: Routing, weights: Tensor, scale: float) -> Tensor:
    """Each token's weighted sum of its experts' rows of y, in float32."""
    rows, ids = routing.rows, routing.ids
    if ids is not None:
        rows = torch.arange(ids.numel(), device=y.device).view(ids.shape)
        rows.masked_fill_((ids < 0) | (ids >= routing.experts), -1)
    assert rows is not None
    rows = rows.view(weights.shape)
    weighted = y[rows.clamp(min=0)].float() * weights.float().unsqueeze(-1)
    return weighted.masked_fill_((rows < 0).unsqueeze(-1), 0.0).sum(1).mul_(scale)
