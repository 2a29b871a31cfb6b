"""How every Triton kernel here is started."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mxfp8_kernels import device


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the current stream of its first argument's device.

    Every kernel takes a constant HOPPER, true from SM90 on, and calls `await_inputs` first.
    """
    where = args[0].device
    hopper = device.describe(where).sm >= 90
    if where.type == "cuda" and where.index != torch.cuda.current_device():
        with torch.cuda.device(where):
            kernel[grid](*args, HOPPER=hopper, launch_pdl=hopper, **options)
    else:
        kernel[grid](*args, HOPPER=hopper, launch_pdl=hopper, **options)


@triton.jit
def await_inputs(HOPPER: tl.constexpr) -> None:
    """With dependent launch a kernel starts early, and must touch no memory before this."""
    if HOPPER:
        gdc_wait()
        # Only after the wait, so that the next kernel never overlaps the one before this.
        gdc_launch_dependents()
