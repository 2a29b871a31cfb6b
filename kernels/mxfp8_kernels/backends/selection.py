"""From what was asked for to a compute mode and a backend, or to an error with the choices."""

from typing import NamedTuple

from mxfp8_kernels.backends.base import Backend
from mxfp8_kernels.backends.cutlass import CutlassBackend
from mxfp8_kernels.backends.fastest import FastestBackend
from mxfp8_kernels.backends.reference import ReferenceBackend
from mxfp8_kernels.backends.triton import BatchInvariantBackend, TritonBackend
from mxfp8_kernels.device import Device
from mxfp8_kernels.formats import COMPUTE_MODES

BACKENDS: dict[str, Backend] = {
    "auto": FastestBackend(),
    "triton": TritonBackend(),
    "cutlass": CutlassBackend(),
    "batch-invariant": BatchInvariantBackend(),
    "reference": ReferenceBackend(),
}
# For the projections of a fused decoder layer.
IN_LAYER = {**BACKENDS, "auto": FastestBackend(in_layer=True)}
GPU_BACKENDS = ("auto", "triton", "cutlass")

# Every GPU that is served, and the mode that `auto` picks on it.
_DEFAULT_COMPUTE = {
    **dict.fromkeys((80, 86), "weight-only"),
    **dict.fromkeys((89, 90), "folded"),
    **dict.fromkeys((100, 103, 120, 121), "exact"),
}


class Plan(NamedTuple):
    compute: str
    backend: str


def _default_compute(device: Device) -> str:
    if device.kind == "cpu":
        return "exact"
    if device.sm not in _DEFAULT_COMPUTE:
        known = ", ".join(f"SM{sm}" for sm in _DEFAULT_COMPUTE)
        raise ValueError(
            f"MXFP8 does not run on {device}. It runs on the CPU and on NVIDIA GPUs from Ampere "
            f"to Blackwell: {known}"
        )
    return _DEFAULT_COMPUTE[device.sm]


def select(
    device: Device, compute: str, backend: str, shape: tuple[int, ...] | None = None
) -> Plan:
    """Resolve "auto". A mode or backend that was named is kept, or this raises ValueError."""
    if compute not in ("auto", *COMPUTE_MODES):
        raise ValueError(f"unknown compute mode {compute!r}; use auto, {', '.join(COMPUTE_MODES)}")
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; use {', '.join(BACKENDS)}")
    default = _default_compute(device)
    compute = default if compute == "auto" else compute

    def runs(name: str, mode: str) -> bool:
        return BACKENDS[name].why_not(device, mode, shape) is None

    candidates = [backend]
    if backend == "auto":
        candidates = ["reference"] if device.kind == "cpu" else ["auto", "triton"]
    for name in candidates:
        if runs(name, compute):
            return Plan(compute, name)

    reason = BACKENDS[candidates[-1]].why_not(device, compute, shape)
    named = ("reference",) if device.kind == "cpu" else GPU_BACKENDS[1:]
    working = {mode: [name for name in named if runs(name, mode)] for mode in COMPUTE_MODES}
    choices = "; ".join(
        f"compute {mode} with backend auto or {' or '.join(names)}"
        for mode, names in working.items()
        if names
    )
    raise ValueError(
        f"backend {backend} cannot run compute {compute} on {device}: {reason}. "
        f"These work: {choices}"
    )
