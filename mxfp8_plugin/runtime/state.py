"""Everything that the plugin knows about one served model."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from mxfp8_kernels.host import (
    BACKENDS,
    MXFP8,
    Plan,
    WeightFormat,
    device,
    flag_values,
    implied_compute,
    plan_for_other_formats,
    runs_other_formats,
    select,
    self_check,
    serving_backend,
)
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.policy.coverage import Coverage
from mxfp8_plugin.runtime.fused import FusionOutcome
from mxfp8_plugin.runtime.settings import Settings
from mxfp8_plugin.weights.update.architecture import Architecture
from mxfp8_plugin.weights.update.constants import Backup
from mxfp8_plugin.weights.update.ledger import Ledger
from mxfp8_plugin.weights.update.writes import Needs

logger = logging.getLogger(__name__)

_ATTRIBUTE = "mxfp8_state"


@dataclass
class ModelState:
    """One rank's state of one model. A speculative draft has a state of its own."""

    # What the launch asked for.
    settings: Settings
    compute: str  # the setting, unless it is "auto" and the checkpoint is weight-only
    backends: Mapping[str, str]  # the backend flags, for "dense" and "MoE" layers
    batch_invariant: bool

    # What the checkpoint says.
    coverage: Coverage
    architecture: Architecture = field(default_factory=Architecture)
    source: str = "quantized at load"
    fp8_kv_cache: bool = False
    unpadded_sizes: set[int] = field(default_factory=set)  # config sizes that SGLang may round up

    # Set when the model is built.
    dtype: torch.dtype = torch.bfloat16
    fallbacks: list[str] = field(default_factory=list)  # the warnings about slower kernels
    needs: Needs = field(default_factory=Needs)
    load_plain: Callable[..., Any] = field(init=False)  # the model's own `load_weights`

    # Set when the model is ready to serve.
    fusion: FusionOutcome = field(init=False)
    description: dict[str, Any] = field(default_factory=dict)  # the section of /server_info

    # These change as weights arrive.
    stream: WeightStream = field(default_factory=WeightStream)
    ledger: Ledger = field(default_factory=Ledger)
    loaded: bool = False
    in_transaction: bool = False
    initial_vectors: dict[str, torch.Tensor] = field(default_factory=dict)  # of a dummy start
    backup: Backup = field(default_factory=list)  # while the weights' memory is released

    @cached_property
    def torch_device(self) -> torch.device:
        """The model's device. First read it while SGLang builds the model with it as default."""
        return torch.empty(0).device

    @cached_property
    def device(self) -> device.Device:
        return device.describe(self.torch_device)

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def plan(
        self, kind: str, shape: tuple[int, ...] | None, weight_format: WeightFormat = MXFP8
    ) -> Plan:
        """The compute mode and backend for such weights. Raises ValueError if none serves them.

        Where the flag names a library with a fallback, this is the fallback. See planning.py.
        """
        # A mode that either flag implies holds for all layers. A setting against it was refused.
        compute = implied_compute(*self.backends.values()) or self.compute
        backend = serving_backend(self.device, self.backends[kind], self.batch_invariant)
        if weight_format == MXFP8:
            fallback = BACKENDS[select(self.device, compute, backend).backend].fallback
            return select(self.device, compute, fallback or backend, shape)
        if not runs_other_formats(backend):
            *others, last = filter(runs_other_formats, flag_values("MoE"))
            raise ValueError(
                f"backend {backend} cannot run {weight_format} experts; use --moe-runner-backend "
                f"{', '.join(others)} or {last}, without deterministic inference"
            )
        return plan_for_other_formats(self.device)

    def check_device(self, dtype: torch.dtype) -> None:
        """Refuse a device, mode or backend that cannot serve, before anything is allocated."""
        for kind in self.backends:
            self.plan(kind, None)
        if dtype == torch.float32 and self.device.kind != "cpu":
            raise ValueError("on a GPU, mxfp8 needs --dtype bfloat16 or float16, not float32")
        self.dtype = dtype

    def check_kernels(self, plans: Iterable[tuple[str, Plan]]) -> None:
        """Kernels that the project has not run on this GPU serve only if they pass a self-check."""
        for kind, plan in plans:
            is_checked = BACKENDS[plan.backend].fallback is not None  # as its layers were planned
            if is_checked or self_check.has_been_run(self.device, plan.backend):
                continue
            try:
                self_check.check(self.torch_device, plan, kind, self.dtype)
            except self_check.WrongResult as error:
                raise ValueError(
                    f"mxfp8 will not serve {kind} layers with backend {plan.backend} in compute "
                    f"{plan.compute} on {self.device}: {error}. `mxfp8 doctor` tests the others"
                ) from None
            logger.info("mxfp8 backend %s passed its self-check for %s layers", plan.backend, kind)


def is_mxfp8(model: object) -> bool:
    return hasattr(model, _ATTRIBUTE)


def state_of(model: object) -> ModelState:
    state: ModelState = getattr(model, _ATTRIBUTE)
    return state
