"""Plain torch with float32 matmuls: the CPU's backend, and the GPU kernels' yardstick."""

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import PackedTensor, Routing


class ReferenceBackend:
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        return None

    def linear(self, x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
        y = reference.matmul(reference.round_activations(x, weight.compute, x.dtype), weight)
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    def route(self, topk_ids: Tensor, experts: int) -> Routing:
        return reference.route(topk_ids, experts)

    def grouped(
        self,
        x: Tensor,
        weight: PackedTensor,
        ends: Tensor,
        gather: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        values = x if activation is None else reference.gated_activation(x, activation)
        values = reference.round_activations(values, weight.compute, x.dtype)
        if gather is not None:
            values = values[gather]
        return reference.grouped_matmul(values, weight, ends).to(x.dtype)

    def combine(
        self, y: Tensor, rows: Tensor, weights: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        return reference.combine(y, rows, weights, scale).to(dtype)
