"""The grouped GEMM of FP8 with float32 scales per 1x128 and 128x128: csrc/blockwise.cuh."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.cuda.cutlass import collective

SPAN = 128  # of a scale
RECIPE = collective.Recipe("blockwise", "Blockwise", {90: (128,), 100: (128,), 120: (128,)})


def why_not(gpu: Device, shape: tuple[int, ...] | None) -> str | None:
    """`shape` is the weight's, [N, K] or [E, N, K], or None for any."""
    if reason := RECIPE.why_not(gpu):
        return reason
    step = SPAN if collective.FAMILIES[gpu.sm] == 120 else 8  # CUTLASS wants whole blocks there
    if shape and shape[-2] % step:
        return f"it needs a multiple of {step} weight rows, not {shape[-2]}"
    if shape and shape[-1] % SPAN:
        return f"it needs a multiple of {SPAN} weight columns, not {shape[-1]}"
    return None


def library_file(sm: int, dtype: torch.dtype) -> Path:
    """For results of this type. Needs no GPU. Raises BuildError."""
    return RECIPE.library_file(sm, dtype)


@cache
def load(sm: int, dtype: torch.dtype) -> collective.Library:
    """Raises BuildError."""
    return collective.library_in(library_file(sm, dtype))


def grouped_gemm(
    x: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], ends: Tensor, dtype: torch.dtype
) -> Tensor:
    """Each row times its expert's weight [N, K] transposed: [M, N].

    x is E4M3 [M, K] and float32 [M, K/128]; weight is E4M3 [E, N, K] and float32
    [E, ceil(N/128), K/128]; `ends` is int32 [E], the first row past each expert, rising and at most
    M. Everything is contiguous, and values start at multiples of 16 bytes. Experts may have any
    number of rows, or none, and M may be 0. Rows past ends[-1] are left unwritten.

    Each 128 columns' sum is scaled and added in float32, and repeats are bit-identical. Nothing
    waits for the device, so this is safe under CUDA graph capture once `load` has run.
    """
    sm = device.describe(ends.device).sm
    library = load(sm, dtype)
    width = RECIPE.width(sm, len(x[0]), len(ends))
    return collective.multiply(library, width, x, weight, ends, None, dtype)
