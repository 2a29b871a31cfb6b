"""The `mxfp8` section of /server_info, which the scheduler sends once it is ready."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from mxfp8_kernels.host import MXFP8, failed_builds
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion.families import Fusion
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.integration.monitoring import metrics
from mxfp8_plugin.integration.monitoring.report import summarize
from mxfp8_plugin.policy.rules import Layer, Policy, Reason
from mxfp8_plugin.runtime.state import is_mxfp8, state_of
from mxfp8_plugin.version import version

Section = dict[str, Any]


def describe(model: nn.Module) -> Section:
    """What this rank serves, in JSON's types."""
    state, summary = state_of(model), summarize(model)
    fallbacks = [*state.fallbacks, *failed_builds]
    if summary.unfolded:
        fallbacks.append(
            f"{len(summary.unfolded)} layers run in exact mode, because folding would damage them"
        )
    return {
        "version": version(),
        "source": state.source,
        "device": str(state.device),
        "compute": state.plan("dense", None).compute,
        "ignore": list(state.settings.ignore.texts),
        "backends": {kind: sorted(names) for kind, names in summary.backends.items()},
        "fallbacks": fallbacks,
        "quantizers": state.fusion.words,
        "fusions": _fusions(state.fusion.layers),
        "bytes_saved": summary.sixteen_bit_bytes - summary.packed_bytes,
        "layers": _layers(model),
    }


def _fusions(layers: Mapping[str, int]) -> dict[str, int]:
    return {fusion.name.lower(): layers[fusion] for fusion in Fusion if fusion in layers}


def _layers(model: nn.Module) -> dict[str, dict[str, str]]:
    """Every module that holds a weight matrix, with its format or why it is not quantized."""
    methods = {name: method for name, _, method in quantized_layers(model)}
    layers = {}
    for name, layer in model.named_modules():
        if method := methods.get(name):
            weights = [weight.packed() for weight in method.weights]
            layers[name] = {
                "format": "MXFP8" if method.weight_format == MXFP8 else str(method.weight_format),
                "compute": "+".join(dict.fromkeys(weight.compute for weight in weights)),
                "backend": "+".join(dict.fromkeys(weight.backend for weight in weights)),
            }
        elif matrices := [p for p in layer.parameters(recurse=False) if p.dim() > 1]:
            dtype = str(matrices[0].dtype).removeprefix("torch.")
            reason = _why_left_out(name, layer, state_of(model).coverage.policy)
            layers[name] = {"format": dtype, "left_out": str(reason)}
    return layers


def _why_left_out(name: str, layer: nn.Module, policy: Policy) -> Reason:
    """SGLang asks the plugin only about the layers that a model lets it quantize."""
    reason: Reason | None = vars(layer).get("mxfp8_left_out")
    is_linear = isinstance(layer, nn.Linear | compat.get("linear") | compat.get("experts"))
    reason = reason or policy.decide(Layer(name, [(name,)])).reason
    return reason or (Reason.HOST if is_linear else Reason.NOT_LINEAR)


def record(model: nn.Module) -> None:
    """Describe the target model. Each pipeline stage calls this, and gets all stages' layers."""
    state = state_of(model)
    state.description = describe(model)
    if (parallel := compat.get("get_parallel")()).pp_size > 1:
        stages = parallel.pp_group.all_gather_object(state.description)
        state.description = join_stages(stages)


def join_stages(stages: list[Section]) -> Section:
    backends: dict[str, set[str]] = {}
    for kind, names in (item for stage in stages for item in stage["backends"].items()):
        backends.setdefault(kind, set()).update(names)
    return stages[0] | {
        "backends": {kind: sorted(names) for kind, names in backends.items()},
        "fallbacks": list(dict.fromkeys(line for stage in stages for line in stage["fallbacks"])),
        "fusions": dict(sum((Counter(stage["fusions"]) for stage in stages), Counter())),
        "bytes_saved": sum(stage["bytes_saved"] for stage in stages),
        "layers": {name: layer for stage in stages for name, layer in stage["layers"].items()},
    }


def scheduler_info(original: Callable[[Any], Section], scheduler: Any) -> Section:
    """SGLang copies this handshake into /server_info and `Engine.get_server_info`."""
    info = original(scheduler)
    if is_mxfp8(model := scheduler.tp_worker.model_runner.model):
        info["mxfp8"] = state_of(model).description
        metrics.start(info["mxfp8"])
    return info


def controller_info(original: Callable[[Any], Section], controller: Any) -> Section:
    """The data-parallel controller passes on only the keys that it knows. Replicas are alike."""
    first = next(iter(compat.scheduler_infos(controller)), {})
    return original(controller) | ({"mxfp8": first["mxfp8"]} if "mxfp8" in first else {})
