"""Tests, fuses and compiles a loaded model's kernels, before SGLang captures its CUDA graphs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from mxfp8_kernels.host import Plan
from mxfp8_plugin.integration.fusion import gate
from mxfp8_plugin.integration.fusion.attention import FusedAttention
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.integration.monitoring.report import report
from mxfp8_plugin.runtime.fused import FusedNorm
from mxfp8_plugin.runtime.state import state_of


def prepare_to_serve(model: nn.Module) -> None:
    state = state_of(model)
    gpu = None if state.device.kind == "cpu" else torch.get_device_module(state.device.kind)
    if gpu is not None:
        # Under PDL a GEMM prefetches its weights before earlier kernels end, so the loaders' writes
        # have to be complete.
        gpu.synchronize()
        state.check_kernels(plans(model))
    state.fusion = gate.fuse(model)
    report(model)
    if gpu is not None:
        warm_up(model, state.dtype, state.device.kind)
        gpu.empty_cache()  # or the KV cache would be sized without this memory


def plans(model: nn.Module) -> list[tuple[str, Plan]]:
    """The distinct pairs of layer kind and plan in the model."""
    methods = (method for _, _, method in quantized_layers(model))
    packed = ((method.kind, weight.packed()) for method in methods for weight in method.weights)
    return sorted({(kind, Plan(weight.compute, weight.backend)) for kind, weight in packed})


def warm_up(model: nn.Module, dtype: torch.dtype, device_type: str) -> None:
    """Run one layer for each distinct set of kernels. Offloaded layers are skipped."""
    kinds: dict[object, Callable[[], None]] = {}
    for _, layer, method in quantized_layers(model):
        weights = [weight.packed() for weight in method.weights]
        if weights[0].data.device.type == device_type:
            fused = getattr(method, "fused", None)
            form = (fused and fused.activation) or getattr(method, "activation", None)
            modes = tuple(weight.compute for weight in weights)
            has_bias = getattr(layer, "bias", None) is not None
            kind = (weights[0].shape, has_bias, form, method.weight_format, modes)
            kinds[kind] = partial(method.warm_up, layer, dtype)
    for name, module in model.named_modules():
        forward = vars(module).get("forward")
        if isinstance(forward, FusedNorm):
            kinds[name.rpartition(".")[2], forward.normalize.__qualname__] = forward.warm_up
        elif isinstance(forward, FusedAttention):
            kinds[FusedAttention] = partial(forward.warm_up, dtype)
    with torch.no_grad():
        for run in kinds.values():
            run()
