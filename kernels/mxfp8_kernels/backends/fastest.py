"""`auto` on Hopper: per shape, Triton or the library kernel that was measured to beat it."""

import torch
from torch import Tensor

from mxfp8_kernels.backends.cutlass import CutlassBackend
from mxfp8_kernels.backends.triton import TritonBackend, choice_for
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION, PackedTensor
from mxfp8_kernels.triton.activations import prepare


def cublas_linear(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    values, scales = prepare(x, "folded")
    assert scales is not None
    return torch._scaled_mm(
        values,
        weight.data.t(),
        scales[:, None],
        weight.scales[None, :],
        bias=bias,
        out_dtype=x.dtype,
        use_fast_accum=x.shape[1] <= MAX_FAST_ACCUMULATION,
    )


class FastestBackend(CutlassBackend):
    """Runs wherever CUTLASS does, since cuBLASLt asks for no more."""

    def linear(self, x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
        if choice_for(x, weight).library_is_faster:
            return cublas_linear(x, weight, bias)
        return TritonBackend.linear(self, x, weight, bias)

    def grouped(
        self,
        x: Tensor,
        weight: PackedTensor,
        ends: Tensor,
        gather: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        if choice_for(x, weight, gather).library_is_faster:
            return CutlassBackend.grouped(self, x, weight, ends, gather, activation)
        return TritonBackend.grouped(self, x, weight, ends, gather, activation)
