"""Describes a device as a plain value, so that selection also works for a GPU that is absent."""

import re
from dataclasses import dataclass
from functools import cache

import torch

# The KiB of shared memory that one CTA may use, on each NVIDIA architecture that is served.
_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
_XPU_SHARED_MEMORY = 64 * 1024  # the smallest among Intel GPUs
SERVED_SMS = tuple(_SHARED_KIB)


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu", "cuda" (NVIDIA only), "rocm", "xpu", or another torch device type
    name: str
    sm: int = 0  # compute capability: 90 for Hopper
    sm_count: int = 1
    shared_memory: int = 99 * 1024  # bytes that one CTA may use
    bandwidth: int | None = None  # the peak of its memory, in bytes per second

    def __str__(self) -> str:
        return f"{self.name} (SM{self.sm})" if self.sm else self.name


@cache
def describe(device: torch.device) -> Device:
    """The result is cached, so `device` must carry its index, as a tensor's device does."""
    if device.type == "xpu":
        xpu = torch.xpu.get_device_properties(device)
        return Device("xpu", xpu.name, 0, xpu.gpu_subslice_count, _XPU_SHARED_MEMORY)
    if device.type != "cuda":
        return Device(device.type, device.type.upper())
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device("rocm", gpu.name)
    return Device(
        "cuda",
        gpu.name,
        gpu.major * 10 + gpu.minor,
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        # The clock is in kHz and the bus in bits, and there are two transfers in a cycle.
        gpu.memory_clock_rate * 1000 * gpu.memory_bus_width // 4,
    )


def imagine(architecture: str) -> Device:
    """A typical device of an architecture, from a name such as "sm80", "xpu" or "cpu"."""
    name = architecture.strip().lower()
    if name == "xpu":
        return Device("xpu", "an Intel GPU", 0, 32, _XPU_SHARED_MEMORY)
    if name == "cpu":
        return Device("cpu", "CPU")
    match = re.fullmatch(r"sm_?([1-9][0-9]{1,2})[af]?", name)
    if match is None:
        known = ", ".join(f"sm{sm}" for sm in SERVED_SMS)
        raise ValueError(f"{architecture!r} is no architecture; use {known}, xpu or cpu")
    sm = int(match[1])
    return Device("cuda", "an NVIDIA GPU", sm, 132, 1024 * _SHARED_KIB.get(sm, 64))
