"""Launches every Triton kernel of this package, with programmatic dependent launch (PDL)."""

from typing import Any

import torch
import triton
import triton.language as tl

from mxfp8_kernels.core import device

# Intel's Triton may lack these functions, and its compiler resolves names even in dead branches.
_nvidia = getattr(tl.extra, "cuda", None)
gdc_wait: Any = getattr(_nvidia, "gdc_wait", None)
gdc_launch_dependents: Any = getattr(_nvidia, "gdc_launch_dependents", None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Runs `kernel` on the current stream of its first argument's device.

    Every kernel takes a constant HOPPER, which is true on SM90 and newer. There the launch uses
    PDL, so the kernel must call `pdl_wait` before it touches global memory.
    """
    where = args[0].device
    if device.describe(where).sm >= 90:
        options.update(HOPPER=True, launch_pdl=True)
    else:
        options["HOPPER"] = False
    if where.index is None or where.index == torch.get_device_module(where).current_device():
        kernel[grid](*args, **options)
    else:
        with torch.get_device_module(where).device(where):
            kernel[grid](*args, **options)


@triton.jit
def pdl_wait(HOPPER: tl.constexpr) -> None:
    """Waits for the previous kernel, which under PDL may still be running."""
    if HOPPER:
        gdc_wait()
        # Signalled only after the wait, so the next kernel can overlap this one but never an
        # earlier one.
        gdc_launch_dependents()
