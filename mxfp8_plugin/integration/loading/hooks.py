"""What has to see the whole model, which SGLang does not show to a quantization method."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from mxfp8_plugin.checkpoint.layer_names import served_as
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers import heads, kv_scales, lora
from mxfp8_plugin.integration.loading import finalize, first_load, sharded_state, shared_experts
from mxfp8_plugin.integration.updates import admission, routes
from mxfp8_plugin.integration.updates.transaction import current_transaction
from mxfp8_plugin.weights.update.dry_run import PackedGuard
from mxfp8_plugin.weights.update.writes import Needs

NamedTensors = Iterable[tuple[str, Tensor]]


@cache
def install() -> None:
    """Runs when an mxfp8 config is first built, so other launches never meet these."""
    compat.wrap("model_class", _model_class)
    compat.wrap("build_model", _build_model)
    compat.wrap("fill_dummy_weights", _fill_dummy_weights)
    compat.wrap("load_weights_directly", _load_weights_directly)
    compat.wrap("load_model", _load_model)
    compat.wrap("save_sharded", _save_sharded, static=True)
    admission.install()
    lora.install()
    first_load.install()
    shared_experts.install()
    routes.install()


def _model_class(original: Callable[[Any], Any], model_config: Any) -> Any:
    """For a method that is not on its list, SGLang swaps Mixtral for one with no fused MoE."""
    if model_config.quantization != "mxfp8":
        return original(model_config)
    model_config.quantization = "fp8"
    try:
        return original(model_config)
    finally:
        model_config.quantization = "mxfp8"


def _build_model(
    original: Callable[..., nn.Module],
    model_config: Any,
    load_config: Any,
    quant_config: Any = None,
) -> Any:
    if quant_config is None or quant_config.get_name() != "mxfp8":
        return original(model_config, load_config, quant_config)
    quant_config.origin = model_config, load_config
    quant_config.read_checkpoint()
    quant_config.check_device(model_config.dtype)
    model: Any = original(model_config, load_config, quant_config)
    finalize.finalize_layers(model, quant_config)
    compat.make_compilable(model)
    is_draft, load = model_config.is_draft_model, model.load_weights
    unused = heads.unused(model, model_config)
    architecture, names = quant_config.architecture, [n for n, _ in model.named_parameters()]
    quant_config.needs = Needs(architecture.config, unused, is_draft, names)
    quant_config.kv_scales = kv_scales.KvScales(model, is_draft)
    if architecture.ties_head and not unused:
        load = heads.with_tied_head(model, load)
    vars(model).update(
        mxfp8_config=quant_config,
        mxfp8_load_plain=partial(_load_plain, quant_config.kv_scales, load),
        load_weights=partial(_load_weights, model),
    )
    if hasattr(model, "get_weights_by_name"):
        vars(model)["get_weights_by_name"] = partial(_read_weight, model, model.get_weights_by_name)
    return model


def _load_model(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Warms up here, since what is allocated while weights load may be kept as part of them."""
    result = original(runner, *args, **kwargs)
    config = getattr(runner.model, "mxfp8_config", None)
    if config is not None and not config.loaded:
        raise ValueError("this --load-format writes past the weight loaders that mxfp8 needs")
    if config is not None:
        flag = compat.worker_flags().kv_cache_dtype
        config.kv_scales.settle_cache_type(runner.model, config, flag)
    if config is not None and (kind := config.device.kind) != "cpu":
        gpu = torch.get_device_module(kind)
        gpu.synchronize()  # a GEMM starts on its weights before the kernels ahead have ended
        config.check_kernels(finalize.plans(runner.model))
        finalize.warm_up(runner.model, config.dtype, kind)
        gpu.empty_cache()  # or the KV cache would be sized without this memory
    return result


def _load_weights(model: Any, weights: NamedTensors, *args: Any, **kwargs: Any) -> Any:
    """Every route that SGLang has for weights, but "direct", calls the model's `load_weights`."""

    def load(tensors: NamedTensors) -> Any:
        return model.mxfp8_load_plain(tensors, *args, **kwargs)

    if transaction := current_transaction.get():
        return transaction.load(model, weights, load)
    config = model.mxfp8_config
    if config.loaded:
        return load(config.stream.translate(weights))
    result = first_load.load(model, weights, load)
    finalize.after_loading(model, config)
    return result


def _load_plain(
    scales: kv_scales.KvScales, original: Any, weights: NamedTensors, *args: Any, **kwargs: Any
) -> Any:
    return original(scales.take(weights), *args, **kwargs)


def _save_sharded(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    save = partial(sharded_state.save, original) if hasattr(model, "mxfp8_config") else original
    save(model, *args, **kwargs)


def _read_weight(model: Any, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    quantized = {layer for layer, _, _ in finalize.quantized_layers(model)}
    if not name.endswith("bias") and served_as(name.rpartition(".")[0]) in quantized:
        raise ValueError(f"{name} is packed; /weights_checker can compare it with a checkpoint")
    return original(name, *args, **kwargs)


def _fill_dummy_weights(
    original: Callable[..., None], model: Any, *args: Any, **kwargs: Any
) -> None:
    original(model, *args, **kwargs)
    for _, _, method in finalize.quantized_layers(model):
        for weight in method.weights:
            weight.live.fill_randomly()
    if hasattr(model, "mxfp8_config"):
        finalize.after_loading(model, model.mxfp8_config)


def _load_weights_directly(
    original: Callable[..., None], model: nn.Module, named_tensors: list[tuple[str, Tensor]]
) -> None:
    if not hasattr(model, "mxfp8_config"):
        original(model, named_tensors)
    elif transaction := current_transaction.get():
        transaction.load(model, named_tensors, partial(original, model))
    else:
        with PackedGuard(model):
            original(model, named_tensors)
