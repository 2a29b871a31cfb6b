"""What a backend provides. Arguments are already checked, 2-D and not empty."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import Activation, Norm, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor


class Backend(Protocol):
    fuses_swiglu: bool = True  # whether `grouped` honours a projection's `swiglu`
    takes_unsorted: bool = True  # whether it takes a routing of `ids`

    def why_not(self, device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
        """Why this backend cannot run such weights here, or None. No shape means any shape."""

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        """Equal for two numbers of rows only if their products compile the same kernels."""
        return None

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        """x or its activation, quantized as that mode says."""

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        """The folded operand for x's RMSNorm."""

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """x @ weight.T + bias."""

    def gemm_split_output(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype, cut: int
    ) -> tuple[Tensor, Tensor]:
        """The product's first `cut` columns and the rest, each contiguous if that is free."""
        y = self.gemm(x, weight, bias, dtype)
        return y[:, :cut], y[:, cut:]

    def gemm_swiglu(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Operand:
        """The folded operand for silu(gate) * up, where those are the halves of the product."""

    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        """Sort the slots by expert, for a model of that type."""

    def grouped(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        """Each row times its expert's weight. Rows that meet no expert may hold anything."""

    def combine(self, y: Tensor, routing: Routing, weights: Tensor, scale: float) -> Tensor:
        """Each token's weighted sum of its rows of y, times `scale`, in y's type. May spoil y."""
