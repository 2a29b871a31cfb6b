"""Weight-only MXFP8 on Hopper: the CUDA and CUTLASS GEMMs, built to decode their weights.

Triton's kernel reads the same layout, and takes the shapes that these cannot.
"""

from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels.backends.cutlass import loads
from mxfp8_kernels.backends.triton import TritonWeightOnlyBackend
from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import Activation, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.hopper import grouped_library as cutlass_library
from mxfp8_kernels.cuda.hopper import library as cuda_library
from mxfp8_kernels.cuda.hopper.dense import dense_gemm
from mxfp8_kernels.cuda.hopper.grouped import grouped_gemm
from mxfp8_kernels.cuda.hopper.routing import MOST_EXPERTS, route
from mxfp8_kernels.tiles import hopper_grouped, selection


@cache
def has_cuda_kernels(dtype: torch.dtype) -> bool:
    return loads(lambda: cuda_library.load(dtype, True), "Triton for weight-only dense layers")


@cache
def has_cutlass_kernels(dtype: torch.dtype) -> bool:
    return loads(lambda: cutlass_library.load(dtype, True), "Triton for weight-only experts")


def _suits(weight: PackedTensor, dtype: torch.dtype) -> bool:
    *experts, n, k = weight.data.shape
    if n % 16 or k % 64:
        return False
    if experts:
        return experts[0] <= MOST_EXPERTS and has_cutlass_kernels(dtype)
    return has_cuda_kernels(dtype)


class HopperWeightOnlyBackend(TritonWeightOnlyBackend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        return super().why_not(device, compute, shape) if device.sm == 90 else "it needs Hopper"

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        return None if _suits(weight, dtype) else super().variant(rows, weight, dtype)

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        values = super().operand(x, compute, activation).values
        return Operand(values.clone() if values.data_ptr() % 16 else values, None)

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if not _suits(weight, dtype):
            return super().gemm(x, weight, bias, dtype)
        gpu = device.describe(x.values.device)
        tile = selection.choose_for_hopper_w8a16(gpu, len(x.values), *weight.data.shape)
        return dense_gemm(x, weight, bias, dtype, tile)

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        if experts <= MOST_EXPERTS and has_cuda_kernels(dtype):
            return route(topk_ids, experts, dtype, True)
        return super().route(topk_ids, experts, dtype)

    def grouped(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        if not _suits(projection.weight, dtype):
            return super().grouped(x, projection, routing, dtype)
        rows, _ = projection.result_shape(x.values, routing)
        tile = hopper_grouped.choose_for_w8a16(rows, len(projection.weight.data))
        return grouped_gemm(x, projection, routing, dtype, tile)
