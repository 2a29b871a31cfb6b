"""Lists the backends, and resolves a requested compute mode and backend to a `Plan`.

A request names a backend by its name or by one of its aliases, which are the server's flag values.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from mxfp8_kernels.backends.base import Alias, Backend
from mxfp8_kernels.backends.cutlass import CUTLASS
from mxfp8_kernels.backends.cutlass_mx import CUTLASS_BLOCK_SCALED
from mxfp8_kernels.backends.deep_gemm import DEEP_GEMM
from mxfp8_kernels.backends.flashinfer import (
    FLASHINFER_CUTEDSL,
    FLASHINFER_CUTLASS,
    FLASHINFER_GATED,
    FLASHINFER_TRTLLM,
)
from mxfp8_kernels.backends.hopper import HOPPER
from mxfp8_kernels.backends.hopper_w8a16 import HOPPER_WEIGHT_ONLY
from mxfp8_kernels.backends.reference import REFERENCE
from mxfp8_kernels.backends.triton import (
    BATCH_INVARIANT,
    TRITON,
    TRITON_BLOCK_SCALED,
    TRITON_WEIGHT_ONLY,
)
from mxfp8_kernels.core.device import SERVED_SMS, Device
from mxfp8_kernels.core.layouts import declare_layouts
from mxfp8_kernels.formats import COMPUTE_MODES

BACKENDS: dict[str, Backend] = {}


def register(*backends: Backend) -> None:
    """Of the backends that share an alias, the first one registered that can run is chosen."""
    for backend in backends:
        if backend.name in BACKENDS:
            raise ValueError(f"there is already a backend named {backend.name!r}")
        BACKENDS[backend.name] = backend
        declare_layouts(backend.name, backend.layouts)


register(
    HOPPER,
    HOPPER_WEIGHT_ONLY,
    TRITON_WEIGHT_ONLY,
    TRITON_BLOCK_SCALED,
    TRITON,
    CUTLASS,
    CUTLASS_BLOCK_SCALED,
    DEEP_GEMM,
    FLASHINFER_CUTEDSL,
    FLASHINFER_CUTLASS,
    FLASHINFER_TRTLLM,
    FLASHINFER_GATED,
    BATCH_INVARIANT,
    REFERENCE,
)


class Plan(NamedTuple):
    """How a weight is stored and multiplied: a compute mode and the name of a backend."""

    compute: str
    backend: str


def _aliases(deterministic: bool = False) -> list[tuple[Alias, Backend]]:
    backends = (each for each in BACKENDS.values() if each.batch_invariant == deterministic)
    return [(alias, backend) for backend in backends for alias in backend.aliases]


def _listed(aliases: Iterable[Alias]) -> tuple[str, ...]:
    """Each value once, and those that are also a backend's name first."""
    values = dict.fromkeys(alias.value for alias in aliases)
    return tuple(sorted(values, key=lambda value: value not in BACKENDS))


def flag_values(kind: str | None = None, deterministic: bool = False) -> tuple[str, ...]:
    """What the server's flag for that kind of layer, or either flag, may be. "auto" is first."""
    return _listed(alias for alias, _ in _aliases(deterministic) if kind in (None, *alias.kinds))


def implied_compute(*values: str) -> str | None:
    """The compute mode that one of these flag values stands for, if any does."""
    modes = (alias.compute for alias, _ in _aliases() if alias.value in values)
    return next(filter(None, modes), None)


def serving_backend(device: Device, value: str, deterministic: bool) -> str:
    """What a server whose flag has that value should pass to `select`."""
    if device.kind == "cpu" and value in flag_values():
        return REFERENCE.name  # so that one command line serves on every device
    return BATCH_INVARIANT.name if deterministic else value


def candidates(device: Device, requested: str) -> list[Backend]:
    """The backends that a name or an alias stands for on this device, best first."""
    found = [each for alias, each in _aliases() if alias.value == requested and alias.where(device)]
    return found or ([BACKENDS[requested]] if requested in BACKENDS else [])


def default_compute(device: Device, *backends: str) -> str:
    """The mode that "auto" means with these backends. Raises ValueError for an unserved device."""
    if device.kind not in ("cpu", "xpu") and device.sm not in SERVED_SMS:
        known = ", ".join(f"SM{sm}" for sm in SERVED_SMS)
        raise ValueError(
            f"MXFP8 does not run on {device}. It runs on the CPU, on Intel GPUs, and on NVIDIA "
            f"GPUs from Ampere to Blackwell: {known}"
        )
    if implied := implied_compute(*backends):
        return implied
    if device.kind == "xpu" or device.sm in (80, 86):
        return "weight-only"
    return "folded" if device.sm in (89, 90) else "exact"


def resolve(
    device: Device, compute: str, backend: str, shape: tuple[int, ...] | None = None
) -> Plan | str:
    """The plan for a mode other than "auto", or else the last candidate's reason for refusing."""
    reason: str | None = "it has no kernels for this device"
    for candidate in candidates(device, backend):
        reason = candidate.why_not(device, compute, shape)
        if reason is None:
            return Plan(compute, candidate.name)
    return str(reason)


def select(
    device: Device, compute: str, backend: str, shape: tuple[int, ...] | None = None
) -> Plan:
    """Resolve "auto". A mode or backend that was named is never replaced by another.

    If it cannot run, this raises a ValueError that lists the choices that can.
    """
    if compute not in ("auto", *COMPUTE_MODES):
        raise ValueError(f"unknown compute mode {compute!r}; use auto, {', '.join(COMPUTE_MODES)}")
    if backend not in BACKENDS and backend not in flag_values():
        known = ", ".join((*flag_values(), BATCH_INVARIANT.name, REFERENCE.name))
        raise ValueError(f"unknown backend {backend!r}; use {known}")
    default = default_compute(device, backend)
    compute = default if compute == "auto" else compute
    plan = resolve(device, compute, backend, shape)
    if isinstance(plan, Plan):
        return plan

    named = (REFERENCE.name,) if device.kind == "cpu" else flag_values()[1:]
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


def library_backend(device: Device, compute: str, kind: str, requested: str) -> Backend | None:
    """The backend with a `fallback` that a server tries for this request before our kernels."""
    if requested == "auto":
        found = [each for each in BACKENDS.values() if each.first_choice(device, kind)]
    else:
        found = [each for each in candidates(device, requested) if each.fallback]
    return next((each for each in found if each.why_not(device, compute, None) is None), None)


def unfolded(device: Device, plan: Plan, shape: tuple[int, ...]) -> Plan:
    """The exact plan for a weight that folding would damage, on the same backend if possible."""
    kept = resolve(device, "exact", plan.backend, shape)
    return kept if isinstance(kept, Plan) else select(device, "exact", "auto", shape)


def runs_other_formats(requested: str) -> bool:
    """Whether a name or an alias stands for a backend that runs weights other than MXFP8."""
    return any(
        backend.other_formats and requested in (backend.name, *_listed(backend.aliases))
        for backend in BACKENDS.values()
    )


@cache
def plan_for_other_formats(device: Device) -> Plan:
    """The plan for weights other than MXFP8, such as MXFP4 and INT4. It is always weight-only."""
    backend = next(each for each in candidates(device, "auto") if each.other_formats)
    return select(device, "weight-only", backend.name)
