"""The grouped GEMM of FP8 with float32 scales per 1x128 and 128x128: csrc/blockwise.cuh."""

from functools import cache

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.cuda.cutlass import collective

SPAN = 128  # elements along K, and weight rows, that share one scale
RECIPE = collective.Recipe("blockwise", "Blockwise", {90: (128,), 100: (128,), 120: (128,)})
library_file, load = RECIPE.library_file, cache(RECIPE.load)


def why_not(gpu: Device, shape: tuple[int, ...] | None) -> str | None:
    """Why this GPU or weight shape ([N, K] or [E, N, K], if given) is unsupported, or None."""
    rows = SPAN if collective.FAMILIES.get(gpu.sm) == 120 else 8  # SM120 needs whole scale blocks
    return RECIPE.why_not(gpu) or collective.why_not_shape(shape, rows, SPAN)


def grouped_gemm(
    x: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], ends: Tensor, dtype: torch.dtype
) -> Tensor:
    """Each row times its expert's weight [N, K] transposed: [M, N].

    x is E4M3 [M, K] and float32 [M, K/128]; weight is E4M3 [E, N, K] and float32
    [E, ceil(N/128), K/128]; `ends` is int32 [E], the first row past each expert, rising and at most
    M. Everything is contiguous, and values start at multiples of 16 bytes. Experts may have any
    number of rows, or none, and M may be 0. Rows past ends[-1] are left unwritten.

    The partial result of each 128 elements along K is scaled and accumulated in float32, and
    repeats are bit-identical. The host never waits for the device, so this is safe under CUDA graph
    capture once `load` has run.
    """
    sm = device.describe(ends.device).sm
    library = load(sm, dtype)
    width = RECIPE.width(sm, len(x[0]), len(ends))
    return collective.grouped_gemm(library, width, x, weight, ends, None, dtype)
