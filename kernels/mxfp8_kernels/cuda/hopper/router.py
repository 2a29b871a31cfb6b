"""Launches an MoE layer's norm, gate and top-k on Hopper, whose kernel is csrc/gemv_router.cu."""

from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.operands import Norm, Operand, Routed, Router, TopK
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.gemv import MAX_TOKENS, holds, new_residual
from mxfp8_kernels.cuda.hopper.gemv_library import load
from mxfp8_kernels.cuda.loading import address, current_stream
from mxfp8_kernels.formats import E4M3

_MIN_EXPERTS, _MAX_EXPERTS = 32, 512  # a CTA takes 16, and a cluster needs two CTAs
_NO_CHOICE = TopK(0)


@cache
def clusters(tokens: int, experts: int, k: int, sm_count: int) -> tuple[int, int] | None:
    """The CTAs and the tokens of a cluster, or None if the kernel cannot run or would be slow.

    Every cluster reads the whole gate, so the kernel pays only while all run side by side.
    """
    if experts % 16 or not _MIN_EXPERTS <= experts <= _MAX_EXPERTS or k % 64:
        return None
    # A GPU that is split into instances may not be able to place the largest clusters.
    ctas = min(experts // 16, 16 if sm_count >= 128 else 8)
    # Half of the SMs is faster if it is enough. A large gate would be read too many times.
    for sms in (sm_count // 2, sm_count if ctas <= 8 else 0):
        per_cluster = ceil_div(tokens, max(1, sms // ctas))
        if per_cluster <= MAX_TOKENS and holds(per_cluster, k, True):
            return ctas, per_cluster
    return None


def _can_choose(top_k: TopK, experts: int) -> bool:
    """Each lane of a warp gets one choice, and a group must lie on whole lanes."""
    whole_lanes = top_k.groups == 1 or (experts in (128, 256, 512) and 32 % top_k.groups == 0)
    return whole_lanes and top_k.k + top_k.shared_experts <= 32


def route_tokens(x: Tensor, norm: Norm, router: Router, quantizes: bool) -> Routed:
    """`Gemv.router`, for sizes that `clusters` accepts and tensors that pass `rows.can_read`.

    The gate is contiguous, and float32 or of x's type. It and the bias are read while earlier
    kernels still run. Repeats are bit-identical. Safe under CUDA graph capture.
    """
    (m, k), gate, where = x.shape, router.weight, x.device
    experts, top_k = len(gate), router.top_k
    plan = clusters(m, experts, k, device.describe(where).sm_count)
    assert plan is not None

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty((m, *shape), dtype=dtype, device=where)

    normalized, total = empty(x.dtype, k), new_residual(norm)
    operand = Operand(empty(E4M3, k), empty(torch.float32)) if quantizes else None
    logits, choices = empty(torch.float32 if router.float_logits else x.dtype, experts), None
    if top_k is not None and _can_choose(top_k, experts):
        width = top_k.k + top_k.shared_experts
        choices = empty(torch.float32, width), empty(torch.int32, width)
    else:
        top_k = _NO_CHOICE
    call = abi.ROUTER.pack(
        x.data_ptr(), address(norm.residual), norm.weight.data_ptr(), address(total),
        normalized.data_ptr(), *map(address, operand or (None, None)),
        gate.data_ptr(), address(top_k.bias), logits.data_ptr(),
        *map(address, choices or (None, None)), current_stream(where.index), x.stride(0),
        m, experts, k, plan[1], plan[0], gate.dtype == torch.float32, router.float_logits,
        top_k.k, top_k.sigmoid, top_k.renormalize, top_k.groups, top_k.top_groups,
        top_k.shared_experts, where.index, norm.epsilon, norm.offset,
        top_k.scale, top_k.shared_weight,
    )  # fmt: skip
    if error := load(x.dtype).router(call):
        raise RuntimeError(f"routing {m} tokens of {k} among {experts} experts: {error.decode()}")
    return Routed(normalized, total, operand, logits, choices)
