"""What a trainer needs to compute as a server does, from weights that change with every step.

Nothing here synchronizes, and torch.compile sees each function as one opaque operator.
"""

from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.backends.registry import BACKENDS, select
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import BLOCK, E4M3, FoldedTensor
from mxfp8_kernels.ops.quantization import check_floats, has_kernel
from mxfp8_kernels.triton.activations import prepare
from mxfp8_kernels.triton.rounding import round_into


def rounded(x: Tensor, dtype: torch.dtype, by_blocks: bool, by_rows: bool) -> Tensor:
    """x [..., K] as `dtype`, rounded to MXFP8, then to E4M3 with a scale per row, or either."""
    check_floats(x, BLOCK)
    x = x.detach().contiguous()
    if torch.compiler.is_compiling():
        compiled: Tensor = _rounded_op(x, dtype, by_blocks, by_rows)
        return compiled
    if not has_kernel(x):
        x = reference.quantize(x).dequantize() if by_blocks else x
        return (reference.quantize_rows(x).dequantize() if by_rows else x).to(dtype)
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    round_into(x, out, None, by_blocks, by_rows)
    return out


def has_folded_gemm(x: Tensor) -> bool:
    """Whether `folded_gemm` takes x. It is used only where it is known to beat a 16-bit GEMM."""
    is_hopper = x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)
    return is_hopper and torch.version.hip is None and x.itemsize == 2 and len(x) > 0


def folded_weight(weight: Tensor) -> FoldedTensor:
    """`fold(quantize(weight))` in one launch, on a GPU."""
    check_floats(weight, BLOCK)
    weight = weight.detach().contiguous()
    if torch.compiler.is_compiling():
        return FoldedTensor(*_folded_weight_op(weight))
    data, scales = _empty_folded(weight)
    round_into(weight, data.view(torch.uint8), scales, True, True)
    return FoldedTensor(data, scales)


def folded_gemm(
    x: Tensor, weight: FoldedTensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    """x [M, K] times the weight's transpose, by the kernels of a server in folded mode.

    For a stack of experts there is no bias, x is sorted by expert, and `ends` is int32 and has the
    end of each expert's rows.
    """
    x = x.detach().contiguous()
    bias = None if bias is None else bias.detach().contiguous()
    if torch.compiler.is_compiling():
        compiled: Tensor = _folded_gemm_op(x, weight.data, weight.scales, bias, ends)
        return compiled
    name = _backend(x.device, tuple(weight.data.shape))
    packed = PackedTensor(weight.data, weight.scales, "folded", name)
    # The GEMMs read their weights before the previous kernel ends. Unlike the CUDA quantizer, this
    # one lets them start only when everything before it, and so `folded_weight`, has finished.
    operand = prepare(x, "folded")
    if ends is None:
        return BACKENDS[name].dense.gemm(operand, packed, bias, x.dtype)
    routing = Routing(len(weight.data), ends)
    return BACKENDS[name].grouped.gemm(operand, Projection(packed), routing, x.dtype)


@cache
def _backend(where: torch.device, shape: tuple[int, ...]) -> str:
    return select(device.describe(where), "folded", "auto", shape).backend


def _empty_folded(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = torch.empty(weight.shape[:-1], dtype=torch.float32, device=weight.device)
    return torch.empty(weight.shape, dtype=E4M3, device=weight.device), scales


@torch.library.custom_op("mxfp8::rounded", mutates_args=())
def _rounded_op(x: Tensor, dtype: torch.dtype, by_blocks: bool, by_rows: bool) -> Tensor:
    return rounded(x, dtype, by_blocks, by_rows)


@torch.library.custom_op("mxfp8::folded_weight", mutates_args=())
def _folded_weight_op(weight: Tensor) -> tuple[Tensor, Tensor]:
    folded = folded_weight(weight)
    return folded.data, folded.scales


@torch.library.custom_op("mxfp8::folded_gemm", mutates_args=())
def _folded_gemm_op(
    x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    return folded_gemm(x, FoldedTensor(data, scales), bias, ends)


_rounded_op.register_fake(lambda x, dtype, *_: x.new_empty(x.shape, dtype=dtype))
_folded_weight_op.register_fake(_empty_folded)
_folded_gemm_op.register_fake(lambda x, data, *_: x.new_empty((x.shape[0], data.shape[-2])))
