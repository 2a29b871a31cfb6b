"""Layers that pass quantized activations to each other, in folded compute.

An unfused linear layer launches a kernel to quantize its input. Here the preceding norm or SwiGLU
produces the quantized input instead.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxfp8_kernels import PackedTensor, linear
from mxfp8_kernels.host import BACKENDS, Norm, Operand, warm_up


class FusionOutcome(NamedTuple):
    words: str  # for the log, such as "fused" or "unfused in this mode"
    layers: Mapping[str, int] = {}  # how many layers got each fusion


class QuantizedActivation:
    """The input [rows, K] of a `FusedLinear`. It is not a tensor, so any other reader fails."""

    __slots__ = ("dtype", "operand", "shape")

    def __init__(self, operand: Operand, dtype: torch.dtype) -> None:
        self.operand, self.dtype, self.shape = operand, dtype, operand.values.shape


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
    """A linear layer on folded weights, whose input and output may be quantized already."""

    def __init__(self, storage: Callable[[], PackedTensor]) -> None:
        self._storage, self.backend = storage, storage().backend
        backend = BACKENDS[self.backend]
        self._quantizer, self._dense = backend.quantizer, backend.fused_dense or backend.dense
        self.gated = False  # whether it returns silu(gate) * up, quantized for the next layer
        self.queries = 0  # if not 0, how many of its columns are returned apart from the rest

    def __call__(self, x: Tensor | QuantizedActivation, bias: Tensor | None) -> Any:
        weight, dense = self._storage(), self._dense
        if isinstance(x, QuantizedActivation):
            operand = x.operand
        elif is_plain(x, weight.shape[1]):
            operand = self._quantizer.operand(x, "folded")
        else:
            return linear(x, weight, bias)
        dtype = x.dtype
        if self.gated:
            return QuantizedActivation(dense.gemm_swiglu(operand, weight, bias, dtype), dtype)
        if self.queries:
            return QueriesAndRest(
                *dense.gemm_split_output(operand, weight, bias, dtype, self.queries)
            )
        return dense.gemm(operand, weight, bias, dtype)


def is_plain(x: Tensor, width: int) -> bool:
    """Whether x is a contiguous, non-empty [rows, width], which a backend takes unchecked."""
    shape = x.shape
    return len(shape) == 2 and shape[0] > 0 and shape[1] == width and x.is_contiguous()


class PrequantizedInput:
    """Carries a norm's quantized output to the experts, while the router gets the 16-bit one."""

    def __init__(self) -> None:
        self._held: tuple[Tensor, Operand] | None = None

    def put(self, x: Tensor, operand: Operand) -> None:
        self._held = x, operand

    def take(self, x: Tensor) -> Operand | None:
        """The operand, once, if x has the address and shape of the tensor that was put."""
        held, self._held = self._held, None
        if held is None or x.data_ptr() != held[0].data_ptr() or x.shape != held[0].shape:
            return None
        return held[1]


class FusedNorm:
    """Replaces an RMSNorm's `forward` by a kernel that also quantizes the result.

    Calls that the kernel does not support go to the original `forward`.
    """

    def __init__(
        self,
        norm: nn.Module,
        epsilon: float,
        backend: str,
        prequantized: PrequantizedInput | None = None,
    ) -> None:
        self._unfused, self._epsilon = norm.forward, epsilon
        self._parameters: Any = norm._parameters
        self._quantizer, self._prequantized = BACKENDS[backend].quantizer, prequantized
        self.feeds_experts = prequantized is not None

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, addition: Any = None, **others: Any
    ) -> Any:
        weight = self._parameters["weight"]
        plain = addition is None and not others and x.dtype == weight.dtype
        if residual is not None:
            plain = plain and residual.shape == x.shape and residual.dtype == x.dtype
            plain = plain and residual.is_contiguous()
        if not plain or not is_plain(x, weight.shape[0]):
            extra = () if addition is None else (addition,)
            return self._unfused(x, residual, *extra, **others)
        out: Any = None if self._prequantized is None else torch.empty_like(x)
        operand = self._quantizer.normalized(x, Norm(weight, self._epsilon, residual, out))
        if self._prequantized is None:
            out = QuantizedActivation(operand, x.dtype)
        else:
            self._prequantized.put(out, operand)
        return out if residual is None else (out, residual)

    def warm_up(self) -> None:
        weight = self._parameters["weight"]
        for rows in warm_up.QUANTIZER_ROW_COUNTS:
            x = weight.new_zeros((rows, len(weight)))
            self(x)
            self(x, torch.zeros_like(x))


def skip_if_quantized(activation: Callable[[Tensor], Tensor], x: Any) -> Any:
    """Replaces an activation's `forward` after a gated `FusedLinear`, which has applied it."""
    return x if isinstance(x, QuantizedActivation) else activation(x)
