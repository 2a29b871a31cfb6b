"""Chooses each layer's kernels: a library's where it is wanted and passes a check, else ours."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import torch

from mxfp8_kernels.host import (
    MXFP8,
    SWIGLU,
    Activation,
    Plan,
    WeightFormat,
    library_backend,
    self_check,
    serving_backend,
)
from mxfp8_plugin.runtime.state import ModelState

logger = logging.getLogger(__name__)

# Takes this rank's value, and returns those of all tensor-parallel ranks.
Gather = Callable[[str | None], list[str | None]]


def plan_layer(
    state: ModelState,
    kind: str,
    shapes: list[tuple[int, ...]],
    gather: Gather,
    weight_format: WeightFormat = MXFP8,
    activation: Activation = SWIGLU,
    has_bias: bool = False,
) -> list[Plan]:
    """A plan for each weight: one for a linear layer, and w13 and w2 for experts."""
    ours = [state.plan(kind, shape, weight_format) for shape in shapes]
    requested = serving_backend(state.device, state.backends[kind], state.batch_invariant)
    backend = library_backend(state.device, ours[0].compute, kind, requested)
    if backend is None or weight_format != MXFP8:
        return ours
    plans = [Plan(ours[0].compute, backend.name) for _ in shapes]
    if kind == "MoE" and backend.moe is not None:
        plans[0] = plans[0]._replace(backend=backend.moe.backend_of_w13(activation, backend.name))
        reason = backend.moe.why_not(shapes, activation, has_bias)
    else:
        reason = backend.why_not(state.device, plans[0].compute, shapes[0])
    if state.dtype not in backend.dtypes:
        reason = f"it does not take {state.dtype}"
    reason = reason or _why_not_trusted(state, plans[-1], kind, activation, gather)
    if reason is None:
        return plans
    line = f"mxfp8 runs {kind} layers on {ours[0].backend}, not {backend.name}, because {reason}"
    if line not in state.fallbacks:
        state.fallbacks.append(line)
        logger.warning("%s", line)
    return ours


def _why_not_trusted(
    state: ModelState, plan: Plan, kind: str, activation: Activation, gather: Gather
) -> str | None:
    """The self-check runs before any weight is stored in the library's layout."""
    failure = _failure(state.torch_device, plan, kind, state.dtype, activation, gather)
    if failure is None:
        return None
    if state.backends[kind] == "auto":
        return f"it failed its self-check: {failure}"
    raise ValueError(
        f"mxfp8 will not serve {kind} layers with backend {plan.backend} on {state.device}: "
        f"{failure}. With backend auto, Triton runs in its place"
    )


@cache
def _failure(
    where: torch.device,
    plan: Plan,
    kind: str,
    dtype: torch.dtype,
    activation: Activation,
    gather: Gather,
) -> str | None:
    """The first rank's failure, if any. FlashInfer's autotuner hangs unless all ranks use it."""

    def check() -> None:
        with torch.cuda.device(where) if where.type == "cuda" else nullcontext():
            self_check.check(where, plan, kind, dtype, activation)

    # SGLang's memory saver takes all that the loader's thread allocates for weights, and would
    # release the library's workspaces with them.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(check).exception()  # a compiler or a download may fail in any way
    own = None if error is None else " ".join(str(error).split())[:300] or type(error).__name__
    if (failure := next(filter(None, gather(own)), None)) is None:
        logger.info("mxfp8 backend %s passed its self-check for %s layers", plan.backend, kind)
    return failure
