"""The grouped GEMM for block-wise FP8, whose float32 scales cover 1x128 and 128x128 elements."""

from itertools import pairwise

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.contexts import never_compiled, without_autocast
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.cuda.cutlass import blockwise as kernel
from mxfp8_kernels.cuda.cutlass.blockwise import SPAN
from mxfp8_kernels.cuda.cutlass.collective import DTYPES
from mxfp8_kernels.formats import E4M3
from mxfp8_kernels.ops.checks import by_counts, checked


@never_compiled
@without_autocast
def blockwise_grouped_gemm(
    values: Tensor,
    scales: Tensor,
    weights: Tensor,
    weight_scales: Tensor,
    rows_per_expert: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Rows [M, K], sorted by expert, times weights [E, N, K] transposed: [M, N] of `out_dtype`.

    `values` is float8_e4m3fn with float32 `scales` [M, K/128], in either order of strides, as
    `per_token_group_quant(x, 128)` gives them. `weights` is float8_e4m3fn with a float32 scale per
    128x128, `weight_scales` [E, ceil(N/128), K/128]. Accumulation is in float32, rounded once to
    bfloat16 or float16. K is a multiple of 128. On a GPU N is a multiple of 8, and on SM120 and
    SM121 of 128.

    `rows_per_expert` is int32 or int64 [E], and any count will do. Rows past its sum give zeros.
    Counts that are negative or sum to more than M raise ValueError on the CPU. On a GPU, where
    checking them would synchronize, they make the whole result NaN.

    Runs on the CPU and on SM90, SM100, SM103, SM120 and SM121, where the first call has nvcc build
    the kernel. Later calls can be captured in a CUDA graph, and repeats are bit-identical.
    """
    if values.ndim != 2 or weights.ndim != 3 or 0 in weights.shape or weights.shape[2] % SPAN:
        raise ValueError(
            f"values must be [M, K] and weights [experts, N, K], not empty, with K a multiple of "
            f"{SPAN}, not {list(values.shape)} and {list(weights.shape)}"
        )
    if out_dtype not in DTYPES:
        raise ValueError(f"out_dtype must be torch.bfloat16 or torch.float16, not {out_dtype}")
    m, (experts, n, k), floats = len(values), weights.shape, (torch.float32,)
    blocks = experts, ceil_div(n, SPAN), k // SPAN
    x = (
        _aligned(checked("values", values, values, (m, k), (E4M3,))),
        checked("scales", scales, values, (m, k // SPAN), floats),
    )
    weight = (
        _aligned(checked("weights", weights, values, (experts, n, k), (E4M3,))),
        checked("weight_scales", weight_scales, values, blocks, floats),
    )
    gpu = device.describe(values.device)
    if not values.is_cpu and (reason := kernel.why_not(gpu, (n, k))):
        raise ValueError(f"blockwise_grouped_gemm cannot run on {gpu}: {reason}")
    gemm = _on_cpu if values.is_cpu else kernel.grouped_gemm
    return by_counts(
        rows_per_expert, values, experts, lambda ends: gemm(x, weight, ends, out_dtype)
    )


def _aligned(values: Tensor) -> Tensor:
    return values.clone() if values.data_ptr() % 16 else values


def _on_cpu(
    x: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], ends: Tensor, dtype: torch.dtype
) -> Tensor:
    def scaled(values: Tensor, scales: Tensor) -> Tensor:
        return values.float().mul_(scales.repeat_interleave(SPAN, dim=1))

    n = weight[0].shape[1]
    y = torch.empty((len(x[0]), n), dtype=dtype, device=ends.device)
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            w = scaled(weight[0][expert], weight[1][expert].repeat_interleave(SPAN, dim=0)[:n])
            y[start:end] = scaled(x[0][start:end], x[1][start:end]) @ w.T
    return y
