"""Plain torch with float32 matmuls. It serves on the CPU, and GPU kernels are tested against it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.backends.base import Alias, Backend, DenseGemm, GroupedGemm, Quantizer, anywhere
from mxfp8_kernels.core.operands import Activation, Norm, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import FLOAT_DTYPES


def _real_rows(ends: Tensor, capacity: int) -> Tensor:
    """Which rows of the masked layout [experts, capacity, ...] are no padding."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    return torch.arange(capacity, device=ends.device) < counts[:, None]


class ReferenceQuantizer(Quantizer):
    """Its operands have no scales: they hold in float32 the values that quantizing would leave."""

    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        values = x if activation is None else reference.activate(x, activation)
        return Operand(reference.round_activations(values, compute, x.dtype), None)

    def masked_operand(
        self, ends: Tensor, rows: int, x: Tensor, compute: str, activation: Activation | None = None
    ) -> Operand:
        real = x[_real_rows(ends, x.shape[1])] if x.ndim == 3 else x[: int(ends[-1])]
        return self.operand(F.pad(real, (0, 0, 0, rows - len(real))), compute, activation)

    def normalized(self, x: Tensor, norm: Norm) -> Operand:
        return self.operand(reference.rms_norm(x, norm), "folded")


class ReferenceDense(DenseGemm):
    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        y = reference.matmul(x.values, weight)
        return (y if bias is None else y.add_(bias)).to(dtype)

    def gemm_gated(
        self,
        x: Operand,
        weight: PackedTensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: Activation,
    ) -> Operand:
        y = self.gemm(x, weight, bias, dtype)
        return REFERENCE.quantizer.operand(y, weight.compute, activation)


class ReferenceGrouped(GroupedGemm):
    def route(self, topk_ids: Tensor, experts: int, dtype: torch.dtype) -> Routing:
        return reference.route(topk_ids, experts)

    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        return reference.grouped_matmul(x.values, projection, routing).to(dtype)

    def combine(self, y: Tensor, routing: Routing, weights: Tensor, scale: float) -> Tensor:
        return reference.combine(y, routing, weights, scale).to(y.dtype)

    def ends_of(self, counts: Tensor) -> Tensor:
        return counts.cumsum(0, dtype=torch.int32)

    def to_masked(self, y: Tensor, ends: Tensor, capacity: int) -> Tensor:
        out = y.new_full((len(ends), capacity, y.shape[1]), torch.nan)
        out[_real_rows(ends, capacity)] = y[: int(ends[-1])]
        return out


REFERENCE = Backend(
    name="reference",
    aliases=(Alias("auto", lambda device: device.kind == "cpu"),),
    why_not=lambda device, compute, shape: None,
    quantizer=ReferenceQuantizer(),
    dense=ReferenceDense(),
    grouped=ReferenceGrouped(),
    dtypes=FLOAT_DTYPES,
    other_formats=True,
    tested=anywhere,
)
