"""Our Triton kernels at every size, in every mode."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels.backends.base import Backend
from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.layouts import elements_per_item, row_spans
from mxfp8_kernels.core.operands import SWIGLU, Activation, Norm, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.tiles import selection
from mxfp8_kernels.triton.activations import normalize, prepare, prepare_mxfp8
from mxfp8_kernels.triton.dense import dense_gemm
from mxfp8_kernels.triton.dequant import widen
from mxfp8_kernels.triton.grouped import grouped_gemm
from mxfp8_kernels.triton.routing import combine, route


def _problem(rows: int, weight: PackedTensor) -> tuple[Device, str, tuple[int, int, int]]:
    *experts, n, k = weight.shape
    op, rows = ("grouped", rows // experts[0]) if experts else ("dense", rows)
    return device.describe(weight.data.device), op, (rows, n, k)


def choice_for(rows: int, weight: PackedTensor) -> selection.Choice:
    gpu, op, sizes = _problem(rows, weight)
    return selection.choose(gpu, op, weight.compute, *sizes)


class TritonBackend(Backend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        if device.sm < 80:
            return "it needs an NVIDIA GPU of SM80 or newer"
        if compute == "folded" and device.sm < 89:
            return "folded compute needs FP8 tensor cores, which came with SM89"
        return None

    def _choose(self, rows: int, weight: PackedTensor) -> selection.Choice:
        return choice_for(rows, weight)

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        return self._choose(rows, weight)

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        return prepare(x, compute, activation)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        return normalize(x, norm)

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        tile, _, split = self._choose(x.values.shape[0], weight)
        return dense_gemm(x, weight, bias, dtype, tile, split)

    def gemm_swiglu(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Operand:
        return prepare(self.gemm(x, weight, bias, dtype), "folded", SWIGLU)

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

    def _choose(self, rows: int, weight: PackedTensor) -> selection.Choice:
        gpu, (*experts, n, k) = device.describe(weight.data.device), weight.data.shape
        if gpu.sm == 90:  # where every tile is known to sum in the same order
            choice = choice_for(rows, weight)
        else:
            choice = selection.choose(
                gpu, "grouped" if experts else "dense", weight.compute, 64, n, k
            )
        return choice._replace(split=None)


class TritonWeightOnlyBackend(TritonBackend):
    """Weights of 4 to 16 bits, reordered so that they decode quickly."""

    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        if device.sm < 80 and device.kind != "xpu":
            return "it needs an NVIDIA GPU of SM80 or newer, or an Intel one"
        return None if compute == "weight-only" else "it runs weight-only compute alone"

    def _choose(self, rows: int, weight: PackedTensor) -> selection.Choice:
        (gpu, op, sizes), dtype = _problem(rows, weight), weight.data.dtype
        bits = 8 * dtype.itemsize // elements_per_item(dtype)
        return selection.choose_for_w8a16(gpu, op, bits, *sizes)

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        values, (n, k) = x.values, weight.shape
        # A row's one scale is applied to the sum, which spares each weight a rounding.
        if weight.scales.shape[1] == 1 or not self._choose(len(values), weight).library_is_faster:
            return super().gemm(x, weight, bias, dtype)
        if weight.data.itemsize == 2:
            return F.linear(values, weight.data, bias)
        y = torch.empty((len(values), n), dtype=dtype, device=values.device)
        for part in row_spans(n, k):
            wide = widen(weight, part, dtype).t()
            if bias is None:
                torch.mm(values, wide, out=y[:, part])
            else:
                torch.addmm(bias[part], values, wide, out=y[:, part])
        return y


class BlockScaledBackend(TritonBackend):
    """MXFP8 on both sides, as Blackwell multiplies it. Ada and Hopper can emulate that."""

    fuses_swiglu = False  # a tile's weight rows have to be one band of the scales

    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        if device.sm < 89:
            return "it needs an NVIDIA GPU of SM89 or newer"
        return None if compute == "exact" else "it runs exact compute alone"

    def _choose(self, rows: int, weight: PackedTensor) -> selection.Choice:
        gpu, op, sizes = _problem(rows, weight)
        return selection.choose_for_block_scales(gpu, op, *sizes)

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        return prepare_mxfp8(x, activation)
