"""SGLang serves some models' shared expert as one more routed one, and so in their format."""

import re
from collections.abc import Callable
from typing import Any

from mxfp8_kernels.core.packed import MXFP8
from mxfp8_plugin.checkpoint import layer_names
from mxfp8_plugin.integration import compat
from mxfp8_plugin.policy.rules import Layer

_SHARED = re.compile(r"(.*)\.(shared_experts?)\.\w+_proj\b")


class _Unfusable:
    """Stands in for the model's class."""

    @staticmethod
    def shared_experts_fusion_disable_reason(*args: Any) -> str:
        return "Only one of the shared and the routed experts is served in MXFP8."


def install() -> None:
    compat.wrap("plan_shared_experts", _plan_shared_experts)


def _plan_shared_experts(
    original: Callable[..., Any], model_class: type, hf_config: Any, config: Any
) -> Any:
    plan = original(model_class, hf_config, config)
    ours = config is not None and config.get_name() == "mxfp8"
    if ours and plan.num_fused_shared_experts and not _served_alike(config):
        return original(_Unfusable, hf_config, config)
    return plan


def _served_alike(config: Any) -> bool:
    if not config.read_checkpoint():
        return False
    stored = map(_SHARED.match, config.coverage.stored_modules())
    usual = {(f"model.layers.{i}.mlp", "shared_experts") for i in range(config.architecture.depth)}
    for block, shared in {(match[1], match[2]) for match in stored if match} or usual:
        layers = {f"{block}.experts": layer_names.expert_parts(f"{block}.experts", 1)}
        for name in (f"{block}.{shared}.gate_up_proj", f"{block}.{shared}.down_proj"):
            layers[name] = layer_names.linear_parts(name, {})
        if len({config.coverage.decide(Layer(*layer)).quantized for layer in layers.items()}) > 1:
            return False
        if config.coverage.weight_format(f"{block}.experts") != MXFP8:
            return False
    return True
