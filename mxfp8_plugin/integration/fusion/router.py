"""Gives an MoE layer's gate and top-k the results that its fused norm has computed for them."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels.host import Router, TopK
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion.families import Gate, part
from mxfp8_plugin.runtime.fused_moe import MoeInput


def has_plain_gate(block: Any) -> bool:
    parameters = part(block, "gate._parameters") or {}
    weight = parameters.get("weight")
    if weight is None or weight.itemsize == 1 or parameters.get("bias") is not None:
        return False
    return type(block.topk) is compat.get("top_k")


def top_k_of(config: Any) -> TopK | None:
    """SGLang's settings in the kernel's terms, or None if SGLang has to choose the experts."""
    bias, shared = config.correction_bias, config.num_shared_topk_slots
    factor, is_applied = config.routed_scaling_factor, config.apply_routed_scaling_factor_on_output
    if config.custom_routing_function is not None or (shared and not config.renormalize):
        return None
    scale = float(factor) if is_applied and factor else 1.0
    top_k = TopK(config.top_k - shared, False, bool(config.renormalize), scale)
    if not config.use_grouped_topk and config.scoring_func != "sigmoid":
        is_plain = config.scoring_func == "softmax" and bias is None and not shared
        return top_k if is_plain else None
    if bias is None or bias.dtype != torch.float32:
        return None
    has_groups = config.use_grouped_topk and config.topk_group < config.num_expert_group
    return top_k._replace(
        sigmoid=True,
        bias=bias,
        groups=config.num_expert_group if has_groups else 1,
        top_groups=config.topk_group if has_groups else 1,
        shared_experts=shared,
        # The experts' sum is multiplied by the factor later, which must not scale a shared expert.
        shared_weight=1.0 if is_applied or not factor else 1 / factor,
    )


def router_of(block: Any, form: Gate) -> Callable[[], Router]:
    parameters = block.gate._parameters
    # With "fake" dispatch, SGLang overwrites the logits before it chooses.
    is_faked = compat.worker_flags().ep_dispatch_algorithm == "fake"
    top_k = None if is_faked else top_k_of(block.topk.topk_config)
    return lambda: Router(parameters["weight"], form.float_logits, top_k)


def treats_shared_as_routed(config: Any) -> bool:
    """Whether SGLang would only split off the shared experts' columns, and join them again.

    Its launches for that cost 3 µs, and keep the experts' kernel from overlapping the router's.
    """
    flags = compat.worker_flags()
    if flags.ep_dispatch_algorithm or flags.expert_distribution_recorder_mode:
        return False
    is_unscaled = config.fused_shared_experts_scaling_factor in (None, 1)
    return config.num_shared_topk_slots > 0 and is_unscaled


def noting_input(fused: MoeInput, unfused: Any, x: Tensor, *args: Any, **more: Any) -> Any:
    """Replaces the `forward` of a block whose gate gets only a copy of x."""
    fused.block_input = x
    try:
        return unfused(x, *args, **more)
    finally:
        fused.block_input = None


def gate(fused: MoeInput, form: Gate, unfused: Any, x: Tensor, *args: Any, **more: Any) -> Any:
    """Replaces the function that computes the logits."""
    if (logits := fused.logits.take(fused.original_of(x))) is None:
        return unfused(x, *args, **more)
    return (logits, None) if form.returns_pair else logits


def top_k(
    fused: MoeInput,
    layer: Any,
    shared_as_routed: bool,
    unfused: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    **more: Any,
) -> Any:
    """Replaces the top-k layer's `forward`.

    The choices enter as a custom routing function, so that SGLang still does all that follows them:
    it captures them for routing replay, maps them for EPLB, and masks the padding.
    """
    choices, config = fused.choices.take(router_logits), layer.topk_config
    if choices is None or more.get("dynamic_expert_bias") is not None:
        return unfused(hidden_states, router_logits, **more)
    vars(layer)["topk_config"] = given = copy.copy(config)
    given.use_grouped_topk = given.apply_routed_scaling_factor_on_output = False
    given.custom_routing_function = partial(_given, choices)
    if shared_as_routed:
        given.shared_experts = type(config.shared_experts)()  # which says that there are none
    try:
        return unfused(hidden_states, router_logits, **more)
    finally:
        vars(layer)["topk_config"] = config


def _given(choices: tuple[Tensor, Tensor], *, topk: int, **_: Any) -> tuple[Tensor, Tensor]:
    if topk != choices[1].shape[1]:
        raise ValueError(f"SGLang wants {topk} experts from the fused router; set MXFP8_FUSE=0")
    return choices
