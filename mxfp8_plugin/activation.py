"""Whether the plugin takes over mxfp8 at all. This has to work even if the rest cannot load."""

import os

import torch

# The accelerators on which SGLang runs and the plugin has no kernels, by torch's device type.
_OTHER_ACCELERATORS = ("hpu", "mps", "musa", "npu")


def why_disabled() -> str | None:
    """This asks how torch was built, so that processes which see no GPU agree with the others."""
    setting = os.environ.get("MXFP8_DISABLE", "").strip() or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"MXFP8_DISABLE={setting!r} is unknown; use 0 or 1")
    if setting == "1":
        return "MXFP8_DISABLE=1 is set"
    if torch.version.hip:
        return "it has no kernels for AMD GPUs"
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type in _OTHER_ACCELERATORS:
        return f"it has no kernels for the device type {accelerator.type}"
    return None
