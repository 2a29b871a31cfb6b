"""Facts about a device, as a value that tests can make up."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu", "cuda" (NVIDIA only), "rocm", or another torch device type
    name: str
    sm: int = 0  # compute capability: 90 for Hopper
    multiprocessors: int = 1
    shared_memory: int = 99 * 1024  # bytes that one block may use

    def __str__(self) -> str:
        return f"{self.name} (SM{self.sm})" if self.sm else self.name


@cache
def describe(device: torch.device) -> Device:
    """`device` must carry its index, as a tensor's does."""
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
    )
