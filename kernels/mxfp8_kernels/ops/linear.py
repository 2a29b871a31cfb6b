"""Dense and grouped GEMMs with packed weights.

On the GPU backends none of these synchronizes, so all can be captured in a CUDA graph
after one eager call of the same shapes, and repeats are bit-identical. There are no gradients.
"""

import torch
from torch import Tensor

from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core.contexts import never_compiled, without_autocast
from mxfp8_kernels.core.operands import Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import FLOAT_DTYPES
from mxfp8_kernels.ops.checks import by_counts, checked, checked_rows


@without_autocast
def linear(x: Tensor, packed: PackedTensor, bias: Tensor | None = None) -> Tensor:
    """x [..., K] @ packed [N, K].T + bias [N], in x's type.

    x is bfloat16 or float16 (float32 too with the reference backend), and is quantized as the
    weights' compute mode says. Inf or NaN in a row of x shows in that row of the result alone.
    """
    if torch.compiler.is_compiling():
        with torch.no_grad():  # the operator has no derivative
            compiled: Tensor = _linear_op(
                x, packed.data, packed.scales, packed.compute, packed.backend, bias
            )
        return compiled
    rows = checked_rows(x, packed, 2)
    n = packed.data.shape[0]
    if bias is not None:
        bias = checked("bias", bias, x, (n,), FLOAT_DTYPES).to(x.dtype)
    if rows.shape[0] == 0:
        return x.new_empty((*x.shape[:-1], n))
    backend = BACKENDS[packed.backend]
    if (gemv := backend.dense.gemv) and gemv.takes_linear(rows, packed):
        y, _ = gemv.linear(rows, packed, bias)
    else:
        operand = backend.quantizer.operand(rows, packed.compute)
        y = backend.dense.gemm(operand, packed, bias, x.dtype)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], n)


@never_compiled
@without_autocast
def grouped_gemm(
    x: Tensor, packed: PackedTensor, rows_per_expert: Tensor, bias: Tensor | None = None
) -> Tensor:
    """x [M, K], sorted by expert, times packed [experts, N, K], plus bias [experts, N].

    Returns [M, N] in x's type.

    `rows_per_expert` is int32 or int64 [experts] on x's device. Rows past its sum give zeros.
    Counts that are negative or sum to more than M raise ValueError on the CPU. On a GPU, where
    checking them would synchronize, they make the whole result NaN.
    """
    if x.ndim != 2:
        raise ValueError(f"x must be [M, K], not {list(x.shape)}")
    x = checked_rows(x, packed, 3)
    (experts, n, _), backend = packed.shape, BACKENDS[packed.backend]
    if bias is not None:
        bias = checked("bias", bias, x, (experts, n), FLOAT_DTYPES).float()

    def gemm(ends: Tensor) -> Tensor:
        if len(x) == 0:
            return x.new_empty((0, n))
        operand, routing = backend.quantizer.operand(x, packed.compute), Routing(experts, ends)
        return backend.grouped.gemm(operand, Projection(packed, bias), routing, x.dtype)

    return by_counts(rows_per_expert, x, experts, gemm)


# torch.compile sees `linear` as one opaque operator.
@torch.library.custom_op("mxfp8::linear", mutates_args=())
def _linear_op(
    x: Tensor, data: Tensor, scales: Tensor, compute: str, backend: str, bias: Tensor | None
) -> Tensor:
    return linear(x, PackedTensor(data, scales, compute, backend), bias)


_linear_op.register_fake(lambda x, data, *_: x.new_empty((*x.shape[:-1], data.shape[0])))
