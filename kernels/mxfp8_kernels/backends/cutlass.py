"""Experts by our CUTLASS grouped GEMM, and dense layers by the one that torch ships.

Torch's writes bfloat16 only, so a float16 model's dense results pass through bfloat16.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels.backends.triton import TritonBackend
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import Activation, Norm, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.hopper import grouped_library as cutlass_library
from mxfp8_kernels.cuda.hopper import library as cuda_library
from mxfp8_kernels.cuda.hopper import rows
from mxfp8_kernels.cuda.hopper.grouped import grouped_gemm
from mxfp8_kernels.cuda.hopper.routing import MOST_EXPERTS, route
from mxfp8_kernels.cuda.jit import BuildError
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.tiles import hopper_grouped

logger = logging.getLogger(__name__)


def loads(load: Callable[[], object], instead: str) -> bool:
    try:
        load()
    except BuildError as error:
        logger.warning("mxfp8 uses %s, which is slower, because %s", instead, error)
        return False
    return True


@cache
def has_cuda_kernels(dtype: torch.dtype) -> bool:
    instead = "Triton or a library in place of its CUDA kernels"
    return loads(lambda: cuda_library.load(dtype, False), instead)


@cache
def has_cutlass_kernels(dtype: torch.dtype) -> bool:
    return loads(lambda: cutlass_library.load(dtype, False), "Triton for experts")


def require_cutlass_kernels(dtype: torch.dtype) -> None:
    try:
        cutlass_library.load(dtype, False)
    except BuildError as error:
        raise BuildError(
            f"backend cutlass cannot run experts: {error}. `mxfp8 build` builds its kernels ahead, "
            "and backends auto and triton work without them"
        ) from None


class CutlassBackend(TritonBackend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        if device.sm != 90:
            return "it needs a Hopper or Blackwell GPU"
        if compute != "folded":
            return "on Hopper it runs folded compute only"
        if shape and shape[-2] % 16:
            return f"it needs a multiple of 16 weight rows, not {shape[-2]}"
        if shape and len(shape) == 3 and shape[0] > MOST_EXPERTS:
            return f"it takes at most {MOST_EXPERTS} experts, not {shape[0]}"
        return None

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        if activation is None and has_cuda_kernels(x.dtype) and rows.can_read(x):
            return rows.quantize_rows(x)
        return super().operand(x, compute, activation)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        if has_cuda_kernels(x.dtype) and rows.can_read(x, norm):
            return rows.quantize_rows(x, norm)
        return super().normalized(x, norm)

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

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        if has_cuda_kernels(dtype):
            return route(topk_ids, experts, dtype)
        return super().route(topk_ids, experts, dtype)

    def grouped(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        require_cutlass_kernels(dtype)
        (count, _), (experts, _, k) = (
            projection.result_shape(x.values, routing),
            projection.weight.shape,
        )
        tile = hopper_grouped.choose(count, experts, k)
        return grouped_gemm(x, projection, routing, dtype, tile)
