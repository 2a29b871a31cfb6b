"""Layers that do part of each other's work, in folded and weight-only compute.

An unfused linear layer launches a kernel to quantize its input. Here the preceding norm or
activation produces the quantized input instead. With few tokens, one kernel does the norm and the
GEMM.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxfp8_kernels import PackedTensor, linear
from mxfp8_kernels.host import BACKENDS, Activation, Norm, Operand, warm_up
from mxfp8_plugin.runtime.fused_moe import Precomputed


class FusionOutcome(NamedTuple):
    words: str  # for the log, such as "fused" or "unfused in this mode"
    layers: Mapping[str, int] = {}  # how many layers got each fusion


class Handoff:
    """The input [rows, K] of a `FusedLinear`. It is not a tensor, so any other reader fails."""

    __slots__ = ("dtype", "shape")
    dtype: torch.dtype
    shape: torch.Size


class QuantizedActivation(Handoff):
    __slots__ = ("operand",)

    def __init__(self, operand: Operand, dtype: torch.dtype) -> None:
        self.operand, self.dtype, self.shape = operand, dtype, operand.values.shape


class GatedActivation(Handoff):
    """The activation's 16-bit result, which the next layer's GEMV quantizes itself."""

    __slots__ = ("values",)

    def __init__(self, values: Tensor) -> None:
        self.values, self.dtype, self.shape = values, values.dtype, values.shape


class Projected(Handoff):
    """Stands for a norm's output, and holds the result of the layer that was to read it."""

    __slots__ = ("_layer", "_result")

    def __init__(self, x: Tensor, layer: "FusedLinear", result: Any) -> None:
        self._layer, self._result, self.dtype, self.shape = layer, result, x.dtype, x.shape

    def result_for(self, layer: "FusedLinear", bias: Tensor | None) -> Any:
        if layer is not self._layer or bias is not layer.bias():
            raise ValueError("a fused norm's output reached another layer; set MXFP8_FUSE=0")
        return self._result


class QueriesAndRest:
    """qkv_proj's output in two tensors, for a model that only calls `split` on it.

    The queries are kept contiguous where the backend can, since attention copies strided ones.
    """

    __slots__ = ("_queries", "_rest")

    def __init__(self, queries: Tensor, rest: Tensor) -> None:
        self._queries, self._rest = queries, rest

    def split(self, sizes: list[int], dim: int) -> tuple[Tensor, ...]:
        if dim not in (1, -1) or sizes[0] != self._queries.shape[1]:
            raise ValueError(f"qkv cannot be split into {sizes} along {dim}; set MXFP8_FUSE=0")
        return self._queries, *self._rest.split_with_sizes(sizes[1:], 1)


class FusedLinear:
    """A linear layer whose input may come from a fused layer, and whose output may go to one."""

    def __init__(self, layer: nn.Module, storage: Callable[[], PackedTensor]) -> None:
        self._parameters, self.storage = layer._parameters, storage
        self.compute, backend = storage().compute, BACKENDS[storage().backend]
        self._quantizer, self._dense = backend.quantizer, backend.fused_dense or backend.dense
        self.activation: Activation | None = None  # applied to its result, for the next layer
        self.queries = 0  # if not 0, how many of its columns are returned apart from the rest
        self.prequantized: Precomputed[Operand] | None = None  # set by a `SharedInput`

    def bias(self) -> Tensor | None:
        return self._parameters.get("bias")

    def __call__(self, x: Tensor | Handoff, bias: Tensor | None) -> Any:
        if isinstance(x, Projected):
            return x.result_for(self, bias)
        weight, dense = self.storage(), self._dense
        values: Any = x.values if isinstance(x, GatedActivation) else x
        if isinstance(x, QuantizedActivation):
            operand = x.operand
        elif not is_plain(values, weight.shape[1]):
            return linear(values, weight, bias)
        elif dense.gemv and dense.gemv.takes_linear(values, weight):
            return self._gemv(values, weight, bias, None)[0]
        else:
            ready = self.prequantized and self.prequantized.take(values)
            operand = ready or self._quantizer.operand(values, self.compute)
        dtype = x.dtype
        if self.activation:
            inner = dense.gemm_gated(operand, weight, bias, dtype, self.activation)
            return QuantizedActivation(inner, dtype)
        if self.queries:
            return QueriesAndRest(
                *dense.gemm_split_output(operand, weight, bias, dtype, self.queries)
            )
        return dense.gemm(operand, weight, bias, dtype)

    def _gemv(
        self, x: Tensor, weight: PackedTensor, bias: Tensor | None, norm: Norm | None
    ) -> tuple[Any, Tensor | None]:
        assert self._dense.gemv is not None
        y, residual = self._dense.gemv.linear(x, weight, bias, norm, self.activation)
        return GatedActivation(y) if self.activation else y, residual

    def normalize(self, x: Tensor, norm: Norm) -> tuple[Any, Tensor | None] | None:
        """A `Normalize`. A GEMV runs at once, so that the new residual is ready."""
        weight, gemv = self.storage(), self._dense.gemv
        if gemv and gemv.takes_linear(x, weight, norm):
            result, residual = self._gemv(x, weight, self.bias(), norm)
            return Projected(x, self, result), residual
        if not self._quantizer.takes_norm(x, norm, self.compute):
            return None
        return QuantizedActivation(self._quantizer.normalized(x, norm), x.dtype), norm.residual


class SharedInput:
    """A norm's output that two layers read. It stays a tensor, and is quantized for the first."""

    def __init__(self, first: FusedLinear, operand: Precomputed[Operand]) -> None:
        self._storage, backend = first.storage, BACKENDS[first.storage().backend]
        self._quantizer, self._gemv = backend.quantizer, (backend.fused_dense or backend.dense).gemv
        self.operand = first.prequantized = operand

    def normalize(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None] | None:
        """A `Normalize`, for folded compute. A GEMV quantizes its input itself."""
        if self._gemv and self._gemv.takes_linear(x, self._storage()):
            return None
        out = torch.empty_like(x)
        self.operand.put(out, self._quantizer.normalized(x, norm._replace(out=out)))
        return out, norm.residual


def is_plain(x: Tensor, width: int) -> bool:
    """Whether x is a contiguous, non-empty [rows, width], which a backend takes unchecked."""
    shape = x.shape
    return len(shape) == 2 and shape[0] > 0 and shape[1] == width and x.is_contiguous()


# Returns a norm's output in the form that its reader wants, and the new residual. It returns None
# if the model's own norm is as fast.
Normalize = Callable[[Tensor, Norm], tuple[Any, Tensor | None] | None]


class FusedNorm:
    """Replaces an RMSNorm's `forward` by a kernel of the layer that reads its output.

    Calls that the kernel does not support go to the original `forward`.
    """

    def __init__(
        self, norm: nn.Module, epsilon: float, offset: float, normalize: Normalize
    ) -> None:
        self._unfused, self.normalize = norm.forward, normalize
        self._epsilon, self._offset = epsilon, offset
        self._parameters: Any = norm._parameters

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, addition: Any = None, **others: Any
    ) -> Any:
        weight = self._parameters["weight"]
        plain = addition is None and not others and x.dtype == weight.dtype
        if residual is not None:
            plain = plain and residual.shape == x.shape and residual.dtype == x.dtype
            plain = plain and residual.is_contiguous()
        plain = plain and is_plain(x, weight.shape[0])
        norm = Norm(weight, self._epsilon, residual, offset=self._offset)
        if plain and (fused := self.normalize(x, norm)):
            return fused[0] if residual is None else fused
        extra = () if addition is None else (addition,)
        return self._unfused(x, residual, *extra, **others)

    def warm_up(self) -> None:
        weight = self._parameters["weight"]
        for rows in warm_up.QUANTIZER_ROW_COUNTS:
            x = weight.new_zeros((rows, len(weight)))
            for residual in (None, torch.zeros_like(x)):
                self.normalize(x, Norm(weight, self._epsilon, residual, offset=self._offset))


def skip_if_gated(activation: Callable[[Tensor], Tensor], x: Any) -> Any:
    """Replaces an activation's `forward` after a gated `FusedLinear`, which has applied it."""
    return x if isinstance(x, Handoff) else activation(x)
