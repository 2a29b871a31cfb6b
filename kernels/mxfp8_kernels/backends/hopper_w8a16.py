"""Weight-only MXFP8 on Hopper: our CUDA and CUTLASS GEMMs, built to dequantize their weights.

The Triton weight-only backend reads the same layout. It runs the shapes that these kernels cannot,
and every shape if they cannot be built.
"""

from collections.abc import Hashable
from functools import cache, partial

import torch
from torch import Tensor

from mxfp8_kernels.backends.base import (
    Alias,
    Backend,
    DenseGemm,
    GroupedGemm,
    Quantizer,
    on_gpu,
    on_hopper,
)
from mxfp8_kernels.backends.builds import loads
from mxfp8_kernels.backends.cutlass import NO_CUDA_KERNELS, NO_CUTLASS_KERNELS
from mxfp8_kernels.backends.hopper_gemv import HOPPER_GEMV
from mxfp8_kernels.backends.triton import MARLIN, TRITON_WEIGHT_ONLY
from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import Activation, Norm, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.hopper import gemv_library
from mxfp8_kernels.cuda.hopper import grouped_library as cutlass_library
from mxfp8_kernels.cuda.hopper import library as cuda_library
from mxfp8_kernels.cuda.hopper.dense import dense_gemm
from mxfp8_kernels.cuda.hopper.gemv import MAX_TOKENS
from mxfp8_kernels.cuda.hopper.grouped import grouped_gemm
from mxfp8_kernels.cuda.hopper.routing import MAX_EXPERTS, route
from mxfp8_kernels.cuda.hopper.rows import can_read, normalize_rows
from mxfp8_kernels.tiles import hopper_grouped, selection
from mxfp8_kernels.tiles.hopper_dense import HopperTile


@cache
def has_cuda_kernels(dtype: torch.dtype) -> bool:
    return loads(lambda: cuda_library.load(dtype, True), "Triton for weight-only dense layers")


@cache
def has_cutlass_kernels(dtype: torch.dtype) -> bool:
    return loads(lambda: cutlass_library.load(dtype, True), "Triton for weight-only experts")


def _has_kernel(weight: PackedTensor, dtype: torch.dtype) -> bool:
    *experts, n, k = weight.data.shape
    if n % 16 or k % 64:
        return False
    if experts:
        return experts[0] <= MAX_EXPERTS and has_cutlass_kernels(dtype)
    return has_cuda_kernels(dtype)


def _tile(x: Operand, weight: PackedTensor) -> HopperTile:
    gpu = device.describe(x.values.device)
    return selection.choose_for_hopper_w8a16(gpu, len(x.values), *weight.data.shape)


class AligningQuantizer(Quantizer):
    """Leaves activations in 16 bits, but copies them if they are not aligned to 16 bytes."""

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        values = super().operand(x, compute, activation).values
        return Operand(values.clone() if values.data_ptr() % 16 else values, None)

    def takes_norm(self, x: Tensor, norm: Norm, compute: str) -> bool:
        """Unlike SGLang's norm, ours lets the GEMM start early. A GEMV is faster for fewer rows."""
        return len(x) > MAX_TOKENS and can_read(x, norm) and has_cuda_kernels(x.dtype)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        return Operand(normalize_rows(x, norm), None)


class HopperWeightOnlyDense(DenseGemm):
    gemv = HOPPER_GEMV
    libraries = (partial(cuda_library.library_file, w8a16=True), gemv_library.library_file)

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        if _has_kernel(weight, dtype):
            return None
        return TRITON_WEIGHT_ONLY.dense.variant(rows, weight, dtype)

    def missing_kernels(self, dtype: torch.dtype) -> str | None:
        return None if has_cuda_kernels(dtype) else NO_CUDA_KERNELS

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if not _has_kernel(weight, dtype):
            return TRITON_WEIGHT_ONLY.dense.gemm(x, weight, bias, dtype)
        return dense_gemm(x, weight, bias, dtype, _tile(x, weight))

    def gemm_gated(
        self,
        x: Operand,
        weight: PackedTensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: Activation,
    ) -> Operand:
        if not _has_kernel(weight, dtype):
            return super().gemm_gated(x, weight, bias, dtype, activation)
        return Operand(dense_gemm(x, weight, bias, dtype, _tile(x, weight), activation), None)


class HopperWeightOnlyGrouped(GroupedGemm):
    gemv = HOPPER_GEMV
    libraries = (
        *HopperWeightOnlyDense.libraries,
        partial(cutlass_library.library_file, w8a16=True),
    )

    def missing_kernels(self, dtype: torch.dtype) -> str | None:
        return None if has_cutlass_kernels(dtype) else NO_CUTLASS_KERNELS

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        if experts <= MAX_EXPERTS and has_cuda_kernels(dtype):
            return route(topk_ids, experts, dtype, True)
        return super().route(topk_ids, experts, dtype)

    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        if not _has_kernel(projection.weight, dtype):
            return TRITON_WEIGHT_ONLY.grouped.gemm(x, projection, routing, dtype)
        rows = projection.likely_rows(x.values, routing)
        tile = hopper_grouped.choose_for_w8a16(rows, len(projection.weight.data))
        return grouped_gemm(x, projection, routing, dtype, tile)


def _why_not(device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
    if device.sm != 90:
        return "it needs Hopper"
    return TRITON_WEIGHT_ONLY.why_not(device, compute, shape)


HOPPER_WEIGHT_ONLY = Backend(
    name="cuda-a16",
    aliases=(Alias("auto", on_gpu), MARLIN),
    why_not=_why_not,
    quantizer=AligningQuantizer(),
    dense=HopperWeightOnlyDense(),
    grouped=HopperWeightOnlyGrouped(),
    layouts=TRITON_WEIGHT_ONLY.layouts,
    tested=on_hopper,
)
