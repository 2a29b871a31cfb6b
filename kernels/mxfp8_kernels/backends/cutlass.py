"""`cutlass` on Hopper: our CUTLASS grouped GEMM for experts, and torch's for dense layers.

Torch's kernel writes only bfloat16, so a float16 model's dense results are rounded to that first.
"""

from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels.backends.base import (
    Alias,
    Backend,
    DenseGemm,
    GroupedGemm,
    Quantizer,
    on_blackwell,
    on_hopper,
)
from mxfp8_kernels.backends.builds import loads
from mxfp8_kernels.backends.hopper_gemv import HOPPER_GEMV
from mxfp8_kernels.backends.triton import choice_for
from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import Activation, Norm, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.hopper import gemv_library, rows
from mxfp8_kernels.cuda.hopper import grouped_library as cutlass_library
from mxfp8_kernels.cuda.hopper import library as cuda_library
from mxfp8_kernels.cuda.hopper.grouped import grouped_gemm
from mxfp8_kernels.cuda.hopper.routing import MAX_EXPERTS, route
from mxfp8_kernels.cuda.toolchain import BuildError
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.tiles import hopper_grouped

# What the start-up line says when one of Hopper's two libraries could not be built.
NO_CUDA_KERNELS = "without our CUDA kernels"
NO_CUTLASS_KERNELS = "Triton in place of our CUTLASS kernels"


@cache
def has_cuda_kernels(dtype: torch.dtype) -> bool:
    """The library of the dense GEMM, the row quantizer and the router's sort. It needs nvcc."""
    instead = "Triton or a library in place of its CUDA kernels"
    return loads(lambda: cuda_library.load(dtype, False), instead)


@cache
def has_cutlass_kernels(dtype: torch.dtype) -> bool:
    """The library of the grouped GEMM. It needs nvcc and CUTLASS's headers."""
    return loads(lambda: cutlass_library.load(dtype, False), "Triton for experts")


class CudaQuantizer(Quantizer):
    """Our CUDA row quantizer if it is built and can read the input, and otherwise Triton's."""

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        if activation is None and has_cuda_kernels(x.dtype) and rows.can_read(x):
            return rows.quantize_rows(x)
        return super().operand(x, compute, activation)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        if has_cuda_kernels(x.dtype) and rows.can_read(x, norm):
            return rows.quantize_rows(x, norm)
        return super().normalized(x, norm)


class CutlassDense(DenseGemm):
    """Runs a dense layer as torch's grouped GEMM with one group."""

    libraries = (cuda_library.library_file,)

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        return choice_for(rows, weight)

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        assert x.scales is not None
        y = torch._scaled_grouped_mm(
            x.values,
            weight.data[None].transpose(1, 2),
            x.scales,
            weight.scales[None],
            offs=torch.full((1,), len(x.values), dtype=torch.int32, device=x.values.device),
            out_dtype=torch.bfloat16,
            use_fast_accum=x.values.shape[1] <= MAX_FAST_ACCUMULATION,
        ).to(dtype)
        return y if bias is None else y.add_(bias)


class CutlassGrouped(GroupedGemm):
    """Our grouped GEMM. If that cannot be built, `fallback` runs, or BuildError is raised."""

    gemv = HOPPER_GEMV
    libraries = (cuda_library.library_file, cutlass_library.library_file, gemv_library.library_file)

    def __init__(self, fallback: GroupedGemm | None = None) -> None:
        self._fallback = fallback

    def missing_kernels(self, dtype: torch.dtype) -> str | None:
        return None if self._fallback is None or has_cutlass_kernels(dtype) else NO_CUTLASS_KERNELS

    def require_kernels(self, dtype: torch.dtype) -> None:
        if self._fallback is not None:
            return
        try:
            cutlass_library.load(dtype, False)
        except BuildError as error:
            raise BuildError(
                f"backend cutlass cannot run experts: {error}. `mxfp8 build` builds its kernels "
                "ahead, and backends auto and triton work without them"
            ) from None

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        if has_cuda_kernels(dtype):
            return route(topk_ids, experts, dtype)
        return super().route(topk_ids, experts, dtype)

    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        if self._fallback is None:
            self.require_kernels(dtype)
        elif not has_cutlass_kernels(dtype):
            return self._fallback.gemm(x, projection, routing, dtype)
        count = projection.likely_rows(x.values, routing)
        gpu = device.describe(x.values.device)
        tile = hopper_grouped.choose(gpu, count, *projection.weight.shape)
        return grouped_gemm(x, projection, routing, dtype, tile)


def _why_not(device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
    if device.sm != 90:
        return "it needs a Hopper or Blackwell GPU"
    if compute != "folded":
        return "on Hopper it runs folded compute only"
    if shape and shape[-2] % 16:
        return f"it needs a multiple of 16 weight rows, not {shape[-2]}"
    if shape and len(shape) == 3 and shape[0] > MAX_EXPERTS:
        return f"it takes at most {MAX_EXPERTS} experts, not {shape[0]}"
    return None


CUTLASS = Backend(
    name="cutlass",
    aliases=(Alias("cutlass", lambda device: not on_blackwell(device)),),
    why_not=_why_not,
    quantizer=CudaQuantizer(),
    dense=CutlassDense(),
    grouped=CutlassGrouped(),
    tested=on_hopper,
)
