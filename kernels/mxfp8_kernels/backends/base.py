"""What a backend provides. Arguments are already checked, 2-D and not empty."""

from typing import Protocol

import torch
from torch import Tensor

from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import Norm, Operand, PackedTensor, Routing


class Backend(Protocol):
    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        """Why this backend cannot run such weights here, or None. No shape means any shape."""

    def operand(self, x: Tensor, compute: str) -> Operand:
        """x, quantized as that mode says."""

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        """The folded operand for x's RMSNorm."""

    def product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """x @ weight.T + bias."""

    def product_in_two(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype, cut: int
    ) -> tuple[Tensor, Tensor]:
        """The product's first `cut` columns and the rest, each contiguous if that is free."""
        y = self.product(x, weight, bias, dtype)
        return y[:, :cut], y[:, cut:]

    def gated_product(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Operand:
        """The folded operand for silu(gate) * up, where those are the halves of the product."""

    def route(self, topk_ids: Tensor, experts: int) -> Routing:
        """Sort the slots by expert."""

    def grouped(
        self,
        x: Tensor,
        weight: PackedTensor,
        ends: Tensor,
        gather: Tensor | None = None,
        activation: str | None = None,
        operand: Operand | None = None,
    ) -> Tensor:
        """Sorted row r is activation(x[gather[r]]) @ weight[its expert].T.

        `operand` is x quantized, if that is at hand already.
        The result has x's type or bfloat16. Rows past the last end may hold anything.
        """

    def combine(
        self, y: Tensor, rows: Tensor, weights: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        """Each token's weighted sum of its rows of y, times `scale`."""
