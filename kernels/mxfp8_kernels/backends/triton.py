"""Our Triton kernels at every size, in every mode."""

import torch
from torch import Tensor

from mxfp8_kernels import device, tuning
from mxfp8_kernels.backends.base import Backend
from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import (
    SWIGLU,
    Activation,
    Norm,
    Operand,
    PackedTensor,
    Projection,
    Routing,
)
from mxfp8_kernels.triton.activations import normalize, prepare
from mxfp8_kernels.triton.dense import dense_gemm
from mxfp8_kernels.triton.grouped import grouped_gemm
from mxfp8_kernels.triton.routing import combine, route


def choice_for(rows: int, weight: PackedTensor) -> tuning.Choice:
    *experts, n, k = weight.data.shape
    op, rows = ("grouped", rows // experts[0]) if experts else ("dense", rows)
    return tuning.choose(device.describe(weight.data.device), op, weight.compute, rows, n, k)


class TritonBackend(Backend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        if device.sm < 80:
            return "it needs an NVIDIA GPU of SM80 or newer"
        if compute == "folded" and device.sm < 89:
            return "folded compute needs FP8 tensor cores, which came with SM89"
        return None

    def _choose(self, rows: int, weight: PackedTensor) -> tuning.Choice:
        return choice_for(rows, weight)

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        return prepare(x, compute, activation)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        return normalize(x, norm)

    def product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        tile, _, split = self._choose(x.values.shape[0], weight)
        return dense_gemm(x, weight, bias, dtype, tile, split)

    def gated_product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Operand:
        return prepare(self.product(x, weight, bias, dtype), "folded", SWIGLU)

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        return route(topk_ids, experts)

    def grouped(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        rows, _ = projection.result_shape(x.values, routing)
        tile = self._choose(rows, projection.weight).tile
        return grouped_gemm(x, projection, routing, dtype, tile)

    def combine(self, y: Tensor, routing: Routing, weights: Tensor, scale: float) -> Tensor:
        return combine(y, routing, weights, scale)


class BatchInvariantBackend(TritonBackend):
    """A row's result does not depend on the other rows, nor on how many there are."""

    def _choose(self, rows: int, weight: PackedTensor) -> tuning.Choice:
        gpu, (*experts, n, k) = device.describe(weight.data.device), weight.data.shape
        if gpu.sm == 90:  # where every tile is known to sum in the same order
            choice = choice_for(rows, weight)
        else:
            choice = tuning.choose(gpu, "grouped" if experts else "dense", weight.compute, 64, n, k)
        return choice._replace(split=False)
