"""How every Triton kernel here is started."""

from typing import Any

import torch
import triton
import triton.language as tl

from mxfp8_kernels.core import device

# Intel's Triton may lack these, and looks up even the names that are not reached.
_nvidia = getattr(tl.extra, "cuda", None)
gdc_wait: Any = getattr(_nvidia, "gdc_wait", None)
gdc_launch_dependents: Any = getattr(_nvidia, "gdc_launch_dependents", None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the current stream of its first argument's device.

    Every kernel takes a constant HOPPER, true from SM90 on, and calls `await_inputs` early.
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
def await_inputs(HOPPER: tl.constexpr) -> None:
    """With dependent launch a kernel starts early, and must touch no memory before this."""
    if HOPPER:
        gdc_wait()
        # Only after the wait, so that the next kernel never overlaps the one before this.
        gdc_launch_dependents()
