"""Keeps a shared expert apart from the routed ones unless all of them are served in MXFP8.

SGLang appends some models' shared expert to the routed experts' stack, which has only one format.
"""

import re
from collections.abc import Callable
from typing import Any

from mxfp8_kernels.host import MXFP8
from mxfp8_plugin.checkpoint import layer_names
from mxfp8_plugin.integration.contract.check import why_off
from mxfp8_plugin.integration.contract.table import Feature
from mxfp8_plugin.integration.layers.config import Mxfp8Config
from mxfp8_plugin.policy.rules import Layer
from mxfp8_plugin.runtime.state import ModelState

_SHARED = re.compile(r"(.*)\.(shared_experts?)\.\w+_proj\b")


class _Unfusable:
    """Passed to SGLang in place of the model's class, to turn the fusion off with a reason."""

    @staticmethod
    def shared_experts_fusion_disable_reason(*args: Any) -> str:
        return "Only one of the shared and the routed experts is served in MXFP8."


def plan_shared_experts(
    original: Callable[..., Any], model_class: type, hf_config: Any, config: Any
) -> Any:
    plan = original(model_class, hf_config, config)
    if not isinstance(config, Mxfp8Config) or not plan.num_fused_shared_experts:
        return plan
    is_safe = config.origin is not None and _served_alike(config.state)
    return plan if is_safe else original(_Unfusable, hf_config, config)


def check_planned(layer: Any, name: str) -> None:
    """Refuse a layer that holds a shared expert if `plan_shared_experts` could not be installed."""
    if layer.num_fused_shared_experts and (reason := why_off(Feature.SHARED_EXPERTS)):
        raise ValueError(f"{name}: {reason}. Add --disable-shared-experts-fusion")


def _served_alike(state: ModelState) -> bool:
    stored = map(_SHARED.match, state.coverage.stored_modules())
    usual = {(f"model.layers.{i}.mlp", "shared_experts") for i in range(state.architecture.depth)}
    for block, shared in {(match[1], match[2]) for match in stored if match} or usual:
        layers = {f"{block}.experts": layer_names.expert_parts(f"{block}.experts", 1)}
        for name in (f"{block}.{shared}.gate_up_proj", f"{block}.{shared}.down_proj"):
            layers[name] = layer_names.linear_parts(name, {})
        if len({state.coverage.decide(Layer(*layer)).quantized for layer in layers.items()}) > 1:
            return False
        if state.coverage.weight_format(f"{block}.experts") != MXFP8:
            return False
    return True
