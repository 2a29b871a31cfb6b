"""Corrects each layer's quantization once the model is built, and prepares it for updates.

While SGLang builds a layer it passes a name prefix that is often short, wrong or empty, and a model
may change the layer afterwards. Only the finished model shows the true names.
"""

from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.fp8 import Fp8KVCacheMethod
from sglang.srt.layers.radix_attention import RadixAttention
from torch import nn

from mxfp8_plugin.checkpoint.arrangement import Arrangement
from mxfp8_plugin.checkpoint.layer_names import is_separate_expert
from mxfp8_plugin.checkpoint.storage import is_kv_scale
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.config import Mxfp8Config, decide
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.integration.layers.moe_options import UnsupportedOption, check_upstream_cpu_runner
from mxfp8_plugin.integration.loading import mending, shared_experts
from mxfp8_plugin.policy.rules import Reason
from mxfp8_plugin.runtime.state import ModelState, state_of
from mxfp8_plugin.weights import guard


def _finalize_experts(model: nn.Module, state: ModelState) -> None:
    """Decide who applies the routed scaling factor, which depends on the enclosing MoE block."""
    on_plain_cpu = state.device.kind == "cpu" and not compat.get("cpu_engine_enabled")()
    for name, layer in model.named_modules():
        if not isinstance(layer, FusedMoE):
            continue
        shared_experts.check_planned(layer, name)
        applies = not compat.scales_routed_experts(model.get_submodule(name.rpartition(".")[0]))
        if isinstance(layer.quant_method, Mxfp8MoEMethod):
            if not applies and state.device.kind not in ("cpu", "cuda"):
                raise ValueError(
                    f"{name}: on {state.device}, whether this model applies its own routed "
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


def finalize_layers(model: nn.Module, config: Mxfp8Config) -> None:
    guard.check_unshared(model)
    for name, layer, method in quantized_layers(model):
        method.name, (reason, is_final) = name, decide(config, layer, name)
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
            method.enclose_models_loader(layer)
    _finalize_experts(model, config.state)
    mending.mend(model, on_cpu=config.state.device.kind == "cpu")
    for name, layer, _ in quantized_layers(model):
        guard.guard_weights(layer, name)
    stored = config.state.architecture.shapes
    if config.kv_cache_quant_algo or any(map(is_kv_scale, stored)):
        for layer in model.modules():  # some models build attention without the config
            if isinstance(layer, RadixAttention) and layer.quant_method is None:
                layer.quant_method = Fp8KVCacheMethod(config)
                layer.quant_method.create_weights(layer)


def after_loading(model: nn.Module) -> None:
    """End the first load. From here on, every load is an update."""
    state = state_of(model)
    if state.loaded:
        return
    state.loaded = True
    architecture = state.architecture
    architecture.parameters = {name for name, _ in model.named_parameters()}
    state.stream.arrangement = Arrangement(
        architecture.config, architecture.shapes, architecture.parameters
    )
    for _, _, method in quantized_layers(model):
        if isinstance(method, Mxfp8LinearMethod):
            method.follows_first_tensor = False  # after a dummy start no tensor has come
    for _, layer, _ in quantized_layers(model) if compat.swaps_parameters() else ():
        guard.unguard(layer)
