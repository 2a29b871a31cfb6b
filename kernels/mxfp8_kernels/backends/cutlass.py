"""GEMMs by the CUTLASS grouped kernel that torch ships; the steps around them stay in Triton.

That kernel writes bfloat16 only, so a float16 model's GEMM results pass through bfloat16.
"""

import torch
from torch import Tensor

from mxfp8_kernels.backends.triton import TritonBackend
from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION, Operand, PackedTensor
from mxfp8_kernels.triton.activations import prepare

_MOST_EXPERTS = 1023


def _scaled_grouped_mm(x: Operand, data: Tensor, scales: Tensor, ends: Tensor) -> Tensor:
    assert x.scales is not None
    return torch._scaled_grouped_mm(
        x.values,
        data.transpose(1, 2),
        x.scales,
        scales,
        offs=ends,
        out_dtype=torch.bfloat16,
        use_fast_accum=data.shape[2] <= MAX_FAST_ACCUMULATION,
    )


class CutlassBackend(TritonBackend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        if device.sm != 90:
            return "it needs a Hopper GPU (SM90)"
        if compute != "folded":
            return "it runs folded compute only"
        if shape and shape[-2] % 16:
            return f"it needs a multiple of 16 weight rows, not {shape[-2]}"
        if shape and len(shape) == 3 and shape[0] > _MOST_EXPERTS:
            return f"it takes at most {_MOST_EXPERTS} experts, not {shape[0]}"
        return None

    def product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        one_group = torch.full((1,), len(x.values), dtype=torch.int32, device=x.values.device)
        y = _scaled_grouped_mm(x, weight.data[None], weight.scales[None], one_group).to(dtype)
        return y if bias is None else y.add_(bias)

    def grouped(
        self,
        x: Tensor,
        weight: PackedTensor,
        ends: Tensor,
        gather: Tensor | None = None,
        activation: str | None = None,
        operand: Operand | None = None,
    ) -> Tensor:
        gathered = prepare(x, "folded", gather, activation)
        return _scaled_grouped_mm(gathered, weight.data, weight.scales, ends)
