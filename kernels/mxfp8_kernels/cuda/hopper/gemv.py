"""Launches Hopper's kernels for a few tokens: csrc/gemv_dense.cu and csrc/gemv_experts.cu.

A weight is folded, or MXFP8 in `layouts.Interleaved`. Repeats are bit-identical, and the launches
are safe under CUDA graph capture. The kernels use PDL and read the weights while earlier kernels
still run, so whatever wrote the weights must have finished before the call.
"""

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.integers import power_of_two_above
from mxfp8_kernels.core.operands import Activation, Experts, Norm
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.gate import packed_gate
from mxfp8_kernels.cuda.hopper.gemv_library import load
from mxfp8_kernels.cuda.loading import address, current_stream

MAX_TOKENS, MAX_PAIRS, K_MULTIPLE = 4, 16, 128
_MAX_ELEMENTS = 16384


def holds(rows: int, k: int, has_norm: bool = False) -> bool:
    """Whether a CTA's registers hold that input. A norm needs twice as many for each element."""
    return power_of_two_above(rows) * k * (1 + has_norm) <= _MAX_ELEMENTS


def new_residual(norm: Norm | None) -> Tensor | None:
    return None if norm is None or norm.residual is None else torch.empty_like(norm.residual)


def linear(
    x: Tensor,
    weight: PackedTensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
) -> tuple[Tensor, Tensor | None]:
    """`Gemv.linear`. N is a multiple of 16, and x and the norm pass `rows.can_read` and `holds`."""
    (m, k), n, where = x.shape, weight.data.shape[0], x.device
    out = torch.empty((m, n // 2 if activation else n), dtype=x.dtype, device=where)
    total = new_residual(norm)
    if bias is not None and bias.data_ptr() % 4:  # the kernel copies two elements at a time
        bias = bias.clone()
    gain, epsilon, residual, _, offset = norm or (None, 0.0, None, None, 0.0)
    call = abi.GEMV.pack(
        x.data_ptr(), address(residual), address(gain), address(total),
        weight.data.data_ptr(), weight.scales.data_ptr(), address(bias), out.data_ptr(),
        current_stream(where.index), packed_gate(activation), x.stride(0),
        m, n, k, weight.compute != "folded",
        where.index, device.describe(where).sm_count, epsilon, offset,
    )  # fmt: skip
    if error := load(x.dtype).dense(call):
        raise RuntimeError(f"GEMV of {m} x {n} x {k}: {error.decode()}")
    return out, total


def experts(x: Tensor, layer: Experts, weights: Tensor, ids: Tensor) -> Tensor:
    """`Gemv.experts`, for an activation that fits an epilogue, and no biases.

    `weights` is float32.
    """
    (w13, w2), (tokens, top_k), where = layer[:2], ids.shape, x.device
    count, width, inner = w2.data.shape
    hidden = torch.empty((tokens * top_k, inner), dtype=x.dtype, device=where)
    out = torch.empty((tokens, width), dtype=x.dtype, device=where)
    call = abi.EXPERTS.pack(
        x.data_ptr(), w13.data.data_ptr(), w13.scales.data_ptr(),
        w2.data.data_ptr(), w2.scales.data_ptr(), ids.data_ptr(), weights.data_ptr(),
        hidden.data_ptr(), out.data_ptr(), current_stream(where.index),
        packed_gate(layer.activation), x.stride(0),
        tokens, top_k, count, width, inner, ids.element_size(), w2.compute != "folded",
        where.index, device.describe(where).sm_count, layer.scale,
    )  # fmt: skip
    if error := load(x.dtype).experts(call):
        raise RuntimeError(f"GEMV of {ids.numel()} experts of {width} x {inner}: {error.decode()}")
    return out
