"""Our Triton kernels at every size, in every mode."""

import torch
from torch import Tensor

from mxfp8_kernels import device, tuning
from mxfp8_kernels.backends.base import Backend
from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import Norm, Operand, PackedTensor, Routing
from mxfp8_kernels.triton import routing
from mxfp8_kernels.triton.activations import normalize, prepare
from mxfp8_kernels.triton.dense import dense_gemm
from mxfp8_kernels.triton.grouped import grouped_gemm


def choice_for(x: Tensor, weight: PackedTensor, gather: Tensor | None = None) -> tuning.Choice:
    rows = x.shape[0] if gather is None else gather.shape[0]
    *experts, n, k = weight.data.shape
    op, rows = ("grouped", rows // experts[0]) if experts else ("dense", rows)
    return tuning.choose(device.describe(x.device), op, weight.compute, rows, n, k)


class TritonBackend(Backend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        if device.sm < 80:
            return "it needs an NVIDIA GPU of SM80 or newer"
        if compute == "folded" and device.sm < 89:
            return "folded compute needs FP8 tensor cores, which came with SM89"
        return None

    def _choose(self, x: Tensor, weight: PackedTensor, gather: Tensor | None) -> tuning.Choice:
        return choice_for(x, weight, gather)

    def operand(self, x: Tensor, compute: str) -> Operand:
        return prepare(x, compute)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        return normalize(x, norm)

    def product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        tile, _, split = self._choose(x.values, weight, None)
        return dense_gemm(x, weight, bias, dtype, tile, split)

    def gated_product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Operand:
        return prepare(self.product(x, weight, bias, dtype), "folded", activation="silu")

    def route(self, topk_ids: Tensor, experts: int) -> Routing:
        return routing.route(topk_ids, experts)

    def grouped(
        self,
        x: Tensor,
        weight: PackedTensor,
        ends: Tensor,
        gather: Tensor | None = None,
        activation: str | None = None,
        operand: Operand | None = None,
    ) -> Tensor:
        # Each token is quantized once, and the GEMM gathers.
        operand = operand or prepare(x, weight.compute, activation=activation)
        tile = self._choose(x, weight, gather).tile
        return grouped_gemm(operand, weight, ends, gather, x.dtype, tile)

    def combine(
        self, y: Tensor, rows: Tensor, weights: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        return routing.combine(y, rows, weights, scale, dtype)


class BatchInvariantBackend(TritonBackend):
    """A row's result does not depend on the other rows, nor on how many there are."""

    def _choose(self, x: Tensor, weight: PackedTensor, gather: Tensor | None) -> tuning.Choice:
        gpu, (*experts, n, k) = device.describe(x.device), weight.data.shape
        if gpu.sm == 90:  # where every tile is known to sum in the same order
            choice = choice_for(x, weight, gather)
        else:
            choice = tuning.choose(gpu, "grouped" if experts else "dense", weight.compute, 64, n, k)
        return choice._replace(split=False)
