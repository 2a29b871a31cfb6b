"""`cutlass` on Blackwell: CUTLASS's grouped GEMM on the block-scaled tensor cores."""

import torch
from torch import Tensor

from mxfp8_kernels.backends.base import Alias, Backend, DenseGemm, GroupedGemm, on_blackwell
from mxfp8_kernels.backends.triton import BlockScaledQuantizer
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.layouts import Swizzled
from mxfp8_kernels.core.operands import Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.cutlass import block_scaled


class CutlassBlockScaledDense(DenseGemm):
    """Runs a dense layer as a grouped GEMM with one expert."""

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        stack = PackedTensor(weight.data[None], weight.scales[None], weight.compute, weight.backend)
        ends = torch.full((1,), len(x.values), dtype=torch.int32, device=x.values.device)
        y = block_scaled.grouped_gemm(x, stack, ends, dtype)
        return y if bias is None else y.add_(bias)


class CutlassBlockScaledGrouped(GroupedGemm):
    fuses_activation = takes_unsorted = False

    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        (weight, bias, place, _), ends = projection, routing.ends
        assert ends is not None
        gather = routing.tokens if place == "first" else None
        y = block_scaled.grouped_gemm(x, weight, ends, dtype, gather)
        if bias is None:
            return y
        rows = torch.arange(len(y), dtype=torch.int32, device=y.device)
        return y.add_(bias[torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)])


def _why_not(device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
    if compute != "exact":
        return "on Blackwell it runs exact compute alone"
    return block_scaled.why_not(device, shape)


CUTLASS_BLOCK_SCALED = Backend(
    name="cutlass-mx",
    aliases=(Alias("cutlass", on_blackwell),),
    why_not=_why_not,
    quantizer=BlockScaledQuantizer(),
    dense=CutlassBlockScaledDense(),
    grouped=CutlassBlockScaledGrouped(),
    layouts={"exact": Swizzled()},
)
