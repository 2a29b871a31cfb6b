"""From what was asked for to a compute mode and a backend, or to an error with the choices."""

from typing import NamedTuple

from mxfp8_kernels.backends.base import Backend
from mxfp8_kernels.backends.cutlass import CutlassBackend
from mxfp8_kernels.backends.cutlass_mx import CutlassBlockScaledBackend
from mxfp8_kernels.backends.deep_gemm import DeepGemmBackend
from mxfp8_kernels.backends.hopper import HopperBackend
from mxfp8_kernels.backends.hopper_w8a16 import HopperWeightOnlyBackend
from mxfp8_kernels.backends.reference import ReferenceBackend
from mxfp8_kernels.backends.triton import (
    BatchInvariantBackend,
    BlockScaledBackend,
    TritonBackend,
    TritonWeightOnlyBackend,
)
from mxfp8_kernels.core.device import SERVED_SMS, Device
from mxfp8_kernels.formats import COMPUTE_MODES

BACKENDS: dict[str, Backend] = {
    "auto": HopperBackend(),
    "triton": TritonBackend(),
    "triton-a16": TritonWeightOnlyBackend(),
    "triton-mx": BlockScaledBackend(),
    "cuda-a16": HopperWeightOnlyBackend(),
    "cutlass": CutlassBackend(),
    "cutlass-mx": CutlassBlockScaledBackend(),
    "deep_gemm": DeepGemmBackend(),
    "batch-invariant": BatchInvariantBackend(),
    "reference": ReferenceBackend(),
}
# For the projections of a fused decoder layer.
IN_LAYER = {**BACKENDS, "auto": HopperBackend(in_layer=True)}
# What the server's flags may name. Each stands for one or more of the above.
GPU_BACKENDS = ("auto", "triton", "cutlass", "deep_gemm", "marlin")


class Plan(NamedTuple):
    compute: str
    backend: str


def default_compute(device: Device, *backends: str) -> str:
    """What "auto" means beside these backends. Raises ValueError if the device is not served."""
    if device.kind not in ("cpu", "xpu") and device.sm not in SERVED_SMS:
        known = ", ".join(f"SM{sm}" for sm in SERVED_SMS)
        raise ValueError(
            f"MXFP8 does not run on {device}. It runs on the CPU, on Intel GPUs, and on NVIDIA "
            f"GPUs from Ampere to Blackwell: {known}"
        )
    if "marlin" in backends or device.kind == "xpu" or device.sm in (80, 86):
        return "weight-only"
    return "folded" if device.sm in (89, 90) else "exact"


def _candidates(device: Device, backend: str) -> list[str]:
    """The best first. The last one's reason is given if none runs."""
    blackwell = device.sm >= 100
    triton = ["triton-a16"] if device.kind == "xpu" else [*["triton-mx"] * blackwell, "triton"]
    marlin = ["cuda-a16", "triton-a16"]
    if backend == "auto":
        return ["reference"] if device.kind == "cpu" else ["auto", *marlin, *triton]
    cutlass = ["cutlass-mx" if blackwell else "cutlass"]
    return {"triton": triton, "cutlass": cutlass, "marlin": marlin}.get(backend, [backend])


def resolve(
    device: Device, compute: str, backend: str, shape: tuple[int, ...] | None = None
) -> Plan | str:
    """The plan for a mode other than "auto", or why there is none."""
    for name in _candidates(device, backend):
        reason = BACKENDS[name].why_not(device, compute, shape)
        if reason is None:
            return Plan(compute, name)
    return str(reason)


def select(
    device: Device, compute: str, backend: str, shape: tuple[int, ...] | None = None
) -> Plan:
    """Resolve "auto". A mode or backend that was named is kept, or this raises ValueError."""
    if compute not in ("auto", *COMPUTE_MODES):
        raise ValueError(f"unknown compute mode {compute!r}; use auto, {', '.join(COMPUTE_MODES)}")
    if backend not in (*BACKENDS, *GPU_BACKENDS):
        known = ", ".join((*GPU_BACKENDS, "batch-invariant", "reference"))
        raise ValueError(f"unknown backend {backend!r}; use {known}")
    default = default_compute(device, backend)
    compute = default if compute == "auto" else compute
    plan = resolve(device, compute, backend, shape)
    if isinstance(plan, Plan):
        return plan

    named = ("reference",) if device.kind == "cpu" else GPU_BACKENDS[1:]
    working = {
        mode: [name for name in named if isinstance(resolve(device, mode, name, shape), Plan)]
        for mode in COMPUTE_MODES
    }
    choices = "; ".join(
        f"compute {mode} with backend auto or {' or '.join(names)}"
        for mode, names in working.items()
        if names
    )
    raise ValueError(
        f"backend {backend} cannot run compute {compute} on {device}: {plan}. These work: {choices}"
    )


def unfolded(device: Device, plan: Plan, shape: tuple[int, ...]) -> Plan:
    """The plan nearest to a folded one that keeps a weight's block scales."""
    kept = resolve(device, "exact", plan.backend, shape)
    return kept if isinstance(kept, Plan) else select(device, "exact", "auto", shape)
