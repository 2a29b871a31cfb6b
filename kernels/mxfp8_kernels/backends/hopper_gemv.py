"""Hopper's kernels for a few tokens, which its folded and weight-only backends share."""

from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels.backends.base import Gemv
from mxfp8_kernels.backends.builds import loads
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Activation, Experts, Norm, Routed, Router
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.hopper import gemv, gemv_library
from mxfp8_kernels.cuda.hopper.router import clusters, route_tokens
from mxfp8_kernels.cuda.hopper.rows import can_read


@cache
def has_gemv_kernels(dtype: torch.dtype) -> bool:
    return loads(lambda: gemv_library.load(dtype), "its general GEMMs for a few tokens")


class HopperGemv(Gemv):
    def takes_linear(self, x: Tensor, weight: PackedTensor, norm: Norm | None = None) -> bool:
        m, k = x.shape
        if m > gemv.MAX_TOKENS or k % gemv.K_MULTIPLE or weight.data.shape[0] % 16:
            return False
        return gemv.holds(m, k, norm is not None) and _can_run(x, norm)

    def linear(
        self,
        x: Tensor,
        weight: PackedTensor,
        bias: Tensor | None,
        norm: Norm | None = None,
        activation: Activation | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return gemv.linear(x, weight, bias, norm, activation)

    def takes_experts(self, x: Tensor, experts: Experts, weights: Tensor) -> bool:
        (_, width, inner), pairs = experts.w2.data.shape, weights.numel()
        if pairs > gemv.MAX_PAIRS or width % gemv.K_MULTIPLE or inner % gemv.K_MULTIPLE:
            return False
        if (
            not experts.activation.fits_epilogue
            or experts.weights_on_input
            or weights.itemsize != 4
        ):
            return False
        if experts.w13_bias is not None or experts.w2_bias is not None:
            return False
        return gemv.holds(len(x), width) and gemv.holds(pairs, inner) and _can_run(x, None)

    def experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        return gemv.experts(x, experts, weights, ids)

    def takes_router(self, x: Tensor, norm: Norm, router: Router) -> bool:
        gate, sm_count = router.weight, device.describe(x.device).sm_count
        if clusters(x.shape[0], gate.shape[0], x.shape[1], sm_count) is None:
            return False
        is_plain = gate.is_contiguous() and gate.data_ptr() % 16 == 0
        return is_plain and gate.dtype in (x.dtype, torch.float32) and _can_run(x, norm)

    def router(self, x: Tensor, norm: Norm, router: Router, quantizes: bool) -> Routed:
        return route_tokens(x, norm, router, quantizes)


def _can_run(x: Tensor, norm: Norm | None) -> bool:
    return can_read(x, norm) and has_gemv_kernels(x.dtype)


HOPPER_GEMV = HopperGemv()
