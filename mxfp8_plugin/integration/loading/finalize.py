"""A second look at a model once it is built, and the account of it once it is loaded.

The prefix under which a layer asks for its method is often short, wrong or empty, and a model may
change a layer afterwards. Only the finished model shows the true names.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.fp8 import Fp8KVCacheMethod
from sglang.srt.layers.radix_attention import RadixAttention
from torch import nn

from mxfp8_kernels.backends.base import KINDS
from mxfp8_kernels.backends.registry import BACKENDS, Plan
from mxfp8_kernels.core.packed import MXFP8
from mxfp8_plugin.checkpoint.arrangement import Arrangement, joined_parts
from mxfp8_plugin.checkpoint.layer_names import is_separate_expert
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion import models
from mxfp8_plugin.integration.layers import kv_scales
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod
from mxfp8_plugin.integration.layers.method import Mxfp8Method
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.integration.layers.moe_options import UnsupportedOption, check_upstream_cpu_runner
from mxfp8_plugin.policy.rules import Reason
from mxfp8_plugin.runtime.fused import FusedNorm
from mxfp8_plugin.runtime.summary import Summary
from mxfp8_plugin.weights import guard

logger = logging.getLogger(__name__)


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Mxfp8Method]]:
    for name, layer in model.named_modules():
        if isinstance(method := vars(layer).get("quant_method"), Mxfp8Method):
            yield name, layer, method


def _finalize_experts(model: nn.Module, config: Any) -> None:
    """Only the block around a layer of experts shows who applies the routed scaling factor."""
    on_plain_cpu = config.device.kind == "cpu" and not compat.get("cpu_engine_enabled")()
    for name, layer in model.named_modules():
        if not isinstance(layer, FusedMoE):
            continue
        applies = not compat.scales_routed_experts(model.get_submodule(name.rpartition(".")[0]))
        if isinstance(layer.quant_method, Mxfp8MoEMethod):
            if not applies and config.device.kind not in ("cpu", "cuda"):
                raise ValueError(
                    f"{name}: on {config.device}, whether this model applies its own routed "
                    "scaling factor varies. MXFP8_IGNORE=experts leaves that to SGLang"
                )
            layer.quant_method.applies_routed_scaling = applies
        elif on_plain_cpu:
            try:
                check_upstream_cpu_runner(layer.moe_runner_config, applies)
            except UnsupportedOption as option:
                raise ValueError(
                    f"{name} stays unquantized, but on the CPU SGLang's own experts ignore {option}"
                ) from None


def finalize_layers(model: nn.Module, config: Any) -> None:
    guard.check_unshared(model)
    for name, layer, method in quantized_layers(model):
        method.name, (reason, is_final) = name, config.decide(layer, name)
        if not isinstance(method, Mxfp8LinearMethod) or is_separate_expert(name):
            if reason is not None:
                raise ValueError(
                    f"{name} must stay unquantized ({reason}), but the model builds it under "
                    "another name. Serve this model without mxfp8"
                )
        elif not method.weights[0].is_as_made():
            method.revert_to_unquantized(layer, Reason.OWN_LOADER)
        elif reason is not None:
            method.revert_to_unquantized(layer, reason)
        else:
            method.follows_first_tensor = not is_final
    _finalize_experts(model, config)
    for name, layer, _ in quantized_layers(model):
        guard.guard_weights(layer, name)
    if config.kv_cache_quant_algo or any(map(kv_scales.is_scale, config.architecture.shapes)):
        for layer in model.modules():  # some models build attention without the config
            if isinstance(layer, RadixAttention) and layer.quant_method is None:
                layer.quant_method = Fp8KVCacheMethod(config)
                layer.quant_method.create_weights(layer)


def plans(model: nn.Module) -> list[tuple[str, Plan]]:
    """Each way in which a kind of layer is served."""
    methods = (method for _, _, method in quantized_layers(model))
    packed = ((method.kind, weight.packed()) for method in methods for weight in method.weights)
    return sorted({(kind, Plan(weight.compute, weight.backend)) for kind, weight in packed})


def summarize(model: nn.Module) -> Summary:
    summary = Summary()
    for name, _, method in quantized_layers(model):
        if any(weight.is_unfolded for weight in method.weights):
            summary.unfolded.append(name)
        kind = (
            method.kind
            if method.weight_format == MXFP8
            else f"{method.weight_format} {method.kind}"
        )
        summary.add(kind, [weight.packed() for weight in method.weights])
    for name, layer in model.named_modules():
        if reason := vars(layer).get("mxfp8_left_out"):
            summary.leave_out(name, reason)
    return summary


def after_loading(model: nn.Module, config: Any) -> None:
    """The first time, get ready for updates, fuse, and log how."""
    if config.loaded:
        return
    config.loaded = True
    architecture = config.architecture
    architecture.parameters = {name for name, _ in model.named_parameters()}
    joined = joined_parts(architecture.parameters)
    config.stream.arrangement = Arrangement(architecture.config, architecture.shapes, joined)
    for _, _, method in quantized_layers(model):
        if isinstance(method, Mxfp8LinearMethod):
            method.follows_first_tensor = False  # after a dummy start no tensor has come
    for _, layer, _ in quantized_layers(model) if compat.swaps_parameters() else ():
        guard.unguard(layer)
    unfused = _why_unfused(model, config)
    if unfused is None:
        models.fuse(model)
    if compat.get("get_parallel")().tp_rank == 0:
        _report(model, config, "fused" if unfused is None else f"unfused {unfused}")


def _why_unfused(model: nn.Module, config: Any) -> str | None:
    if not config.settings.fuse:
        return "by MXFP8_FUSE"
    return (
        models.why_not(model) if config.plan("dense", None).compute == "folded" else "in this mode"
    )


def warm_up(model: nn.Module, dtype: torch.dtype, device_type: str) -> None:
    """Runs one layer of each kind, unless it is offloaded."""
    kinds: dict[object, Callable[[], None]] = {}
    for _, layer, method in quantized_layers(model):
        weights = [weight.packed() for weight in method.weights]
        if weights[0].data.device.type == device_type:
            fused = getattr(method, "fused", None)
            form = (fused and fused.gated) or getattr(method, "activation", None)
            modes = tuple(weight.compute for weight in weights)
            has_bias = getattr(layer, "bias", None) is not None
            kind = (weights[0].shape, has_bias, form, method.weight_format, modes)
            kinds[kind] = partial(method.warm_up, layer, dtype)
    for name, module in model.named_modules():
        if isinstance(norm := vars(module).get("forward"), FusedNorm):
            kinds[name.rpartition(".")[2], norm.feeds_experts] = norm.warm_up
    with torch.no_grad():
        for run in kinds.values():
            run()


def _report(model: nn.Module, config: Any, fusion_state: str) -> None:
    named = sorted(set(compat.requested_backends().values()) - {"auto"})
    note = f" (in place of {' and '.join(named)})" if named and config.device.kind == "cpu" else ""
    compute = config.plan("dense", None).compute
    summary = summarize(model)
    parts = (BACKENDS[name].part_for(k) for k in KINDS for name in summary.backends.get(k, ()))
    if missing := next(filter(None, (part.missing_kernels(config.dtype) for part in parts)), None):
        note = f" ({missing})"
    line = summary.line(config.source, compute, str(config.device), note)
    logger.info("%s; quantizers %s", line, fusion_state)
    used = (config.settings.ignore.matching(name) for name, _ in model.named_modules())
    for pattern in sorted(config.coverage.unused_patterns.difference(*used)):
        logger.warning("MXFP8_IGNORE pattern %r matches no layer on this rank", pattern)
