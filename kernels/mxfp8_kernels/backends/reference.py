"""Plain torch with float32 matmuls: the CPU's backend, and the GPU kernels' yardstick."""

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.backends.base import Backend
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import SWIGLU, Activation, Norm, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor


class ReferenceBackend(Backend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        return None

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        """Always the float32 values that the mode would multiply."""
        values = x if activation is None else reference.activate(x, activation)
        return Operand(reference.round_activations(values, compute, x.dtype), None)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        return self.operand(reference.rms_norm(x, norm), "folded")

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        y = reference.matmul(x.values, weight)
        return (y if bias is None else y.add_(bias)).to(dtype)

    def gemm_swiglu(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Operand:
        return self.operand(self.gemm(x, weight, bias, dtype), "folded", SWIGLU)

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        return reference.route(topk_ids, experts)

    def grouped(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        return reference.grouped_matmul(x.values, projection, routing).to(dtype)

    def combine(self, y: Tensor, routing: Routing, weights: Tensor, scale: float) -> Tensor:
        return reference.combine(y, routing, weights, scale).to(y.dtype)
