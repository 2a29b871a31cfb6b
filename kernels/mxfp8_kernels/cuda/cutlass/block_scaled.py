"""The grouped GEMM on Blackwell's MXFP8 tensor cores: csrc/block_scaled.cuh."""

from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.operands import Operand
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.cutlass import collective
from mxfp8_kernels.formats import BLOCK, E4M3

RECIPE = collective.Recipe("block_scaled", "BlockScaled", {100: (64, 128), 120: (32, 128)})
library_file, load = RECIPE.library_file, cache(RECIPE.load)


def why_not(gpu: Device, shape: tuple[int, ...] | None) -> str | None:
    """Why this GPU or weight shape ([N, K] or [E, N, K], if given) is unsupported, or None."""
    return RECIPE.why_not(gpu) or collective.why_not_shape(shape, 8, BLOCK)


def _require(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, where: torch.device
) -> None:
    actual = tensor.shape, tensor.dtype, tensor.device
    if actual != (shape, dtype, where) or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous {list(shape)} of {dtype} on {where}, not "
            f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}, strides {tensor.stride()}"
        )


def grouped_gemm(
    x: Operand, weight: PackedTensor, ends: Tensor, dtype: torch.dtype, gather: Tensor | None = None
) -> Tensor:
    """Row r is x[r], or x[gather[r]], times its expert's weight [N, K] transposed: [M, N].

    x is E4M3 [T, K] with plain E8M0 scales [T, K/32]. The weight is E4M3 [E, N, K] with each
    expert's scales swizzled, uint8 [E, ceil(N/128), ceil(K/128), 32, 4, 4], and padded with zeros.
    `ends` is int32 [E], the first row past each expert, rising and at most M; `gather` is int32
    [M]. Everything is contiguous, values and weight scales start at multiples of 16 bytes, and N is
    a multiple of 8. Experts may have any number of rows, or none, and M may be 0. Rows past
    ends[-1] are left unwritten, and their part of `gather` is not read.

    Accumulation is in float32, rounded once to `dtype`, and repeats are bit-identical. The host
    never waits for the device, so this is safe under CUDA graph capture once `load` has run.
    """
    (values, scales), (experts, n, k) = x, weight.shape
    assert scales is not None
    rows, swizzled = len(values if gather is None else gather), (ceil_div(n, 128), ceil_div(k, 128))
    # The kernel sees only addresses, and would read another layout without complaint.
    for name, tensor, shape, kind in (
        ("x", values, (len(values), k), E4M3),
        ("x's scales", scales, (len(values), k // BLOCK), torch.uint8),
        ("the weight", weight.data, (experts, n, k), E4M3),
        ("the weight's scales", weight.scales, (experts, *swizzled, 32, 4, 4), torch.uint8),
        ("ends", ends, (experts,), torch.int32),
        ("gather", gather, (rows,), torch.int32),
    ):
        if tensor is not None:
            _require(name, tensor, shape, kind, values.device)
    sm = device.describe(values.device).sm
    operands = (values, scales), (weight.data, weight.scales)
    library = load(sm, dtype)
    return collective.grouped_gemm(
        library, RECIPE.width(sm, rows, experts), *operands, ends, gather, dtype
    )
