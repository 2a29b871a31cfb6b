"""Plain torch with float32 matmuls: the CPU's backend, and the GPU kernels' yardstick."""

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.backends.base import Backend
from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import Norm, Operand, PackedTensor, Routing


class ReferenceBackend(Backend):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        return None

    def operand(self, x: Tensor, compute: str) -> Operand:
        """Always the float32 values that the mode would multiply."""
        return Operand(reference.round_activations(x, compute, x.dtype), None)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        return self.operand(reference.rms_norm(x, norm), "folded")

    def product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        y = reference.matmul(x.values, weight)
        return (y if bias is None else y.add_(bias)).to(dtype)

    def gated_product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Operand:
        gate_up = self.product(x, weight, bias, dtype)
        return self.operand(reference.gated_activation(gate_up, "silu"), "folded")

    def route(self, topk_ids: Tensor, experts: int) -> Routing:
        return reference.route(topk_ids, experts)

    def grouped(
        self,
        x: Tensor,
        weight: PackedTensor,
        ends: Tensor,
        gather: Tensor | None = None,
        activation: str | None = None,
        operand: Operand | None = None,
    ) -> Tensor:
        values = x if activation is None else reference.gated_activation(x, activation)
        if operand is None:
            values = reference.round_activations(values, weight.compute, x.dtype)
        else:
            values = operand.values
        if gather is not None:
            values = values[gather]
        return reference.grouped_matmul(values, weight, ends).to(x.dtype)

    def combine(
        self, y: Tensor, rows: Tensor, weights: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        return reference.combine(y, rows, weights, scale).to(dtype)
