"""Wrappers around SGLang's model loader, for the steps that need the whole model.

A quantization method sees one layer at a time. Each wrapper passes other launches straight through.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from mxfp8_kernels.host import use_tables
from mxfp8_plugin.checkpoint.layer_names import served_as
from mxfp8_plugin.checkpoint.storage import MX_BLOCK
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract.check import require
from mxfp8_plugin.integration.contract.table import Feature
from mxfp8_plugin.integration.layers import heads
from mxfp8_plugin.integration.layers.config import Mxfp8Config
from mxfp8_plugin.integration.layers.kv_scales import KvScales, kv_scales_of
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.integration.layers.model_state import Origin
from mxfp8_plugin.integration.loading import finalize, first_load, warm_up
from mxfp8_plugin.integration.monitoring import server_info
from mxfp8_plugin.integration.updates.transaction import current_transaction
from mxfp8_plugin.runtime.state import is_mxfp8, state_of
from mxfp8_plugin.weights.update.constants import initial_vectors
from mxfp8_plugin.weights.update.dry_run import PackedGuard
from mxfp8_plugin.weights.update.writes import Needs

NamedTensors = Iterable[tuple[str, Tensor]]


def model_class(original: Callable[[Any], Any], model_config: Any) -> Any:
    """Ask for the class as "fp8". For "mxfp8", SGLang would pick a Mixtral without a fused MoE."""
    if model_config.quantization != "mxfp8":
        return original(model_config)
    model_config.quantization = "fp8"
    try:
        return original(model_config)
    finally:
        model_config.quantization = "mxfp8"


def check_expert_shards(original: Callable[[Any], None], runner: Any) -> None:
    """SGLang wants a rank's experts in whole stored blocks, but we cut block FP8 anywhere."""
    config = runner.model_config.hf_config
    stored = getattr(config, "quantization_config", None)
    if runner.model_config.quantization != "mxfp8" or "weight_block_size" not in (stored or {}):
        original(runner)
        return
    config.quantization_config = {"weight_block_size": MX_BLOCK}
    try:
        original(runner)
    finally:
        config.quantization_config = stored


def quant_config(original: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    config = original(model_config, load_config)
    if isinstance(config, Mxfp8Config):
        config.origin = Origin(model_config, load_config)
    return config


def build_model(
    original: Callable[..., nn.Module],
    model_config: Any,
    load_config: Any,
    quant_config: Any = None,
) -> Any:
    if quant_config is None or quant_config.get_name() != "mxfp8":
        return original(model_config, load_config, quant_config)
    if not isinstance(quant_config, Mxfp8Config):
        raise TypeError(f"SGLang chose its own {type(quant_config).__name__} for mxfp8")
    quant_config.origin = Origin(model_config, load_config)
    state = quant_config.state
    use_tables(state.settings.tiles)
    state.check_device(model_config.dtype)
    model: Any = original(model_config, load_config, quant_config)
    finalize.finalize_layers(model, quant_config)
    compat.make_compilable(model)
    is_draft, load = model_config.is_draft_model, model.load_weights
    unused = heads.unused(model, model_config)
    names = [name for name, _ in model.named_parameters()]
    state.needs = Needs(state.architecture.config, unused, is_draft, names)
    if state.architecture.ties_head and not unused:
        load = heads.with_tied_head(model, load)
    scales = KvScales(model, quant_config, is_draft)
    state.load_plain = partial(_load_plain, scales, load)
    state.attach_to(model)
    vars(model).update(mxfp8_kv_scales=scales, load_weights=partial(_load_weights, model))
    if hasattr(model, "get_weights_by_name"):
        vars(model)["get_weights_by_name"] = partial(_read_weight, model, model.get_weights_by_name)
    return model


def load_model(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Kernels first run here, after the loader.

    SGLang's memory saver treats whatever is allocated inside the loader as weights, and would
    release the kernels' workspaces with them.
    """
    result = original(runner, *args, **kwargs)
    if is_mxfp8(model := runner.model):
        if not state_of(model).loaded:
            raise ValueError("this --load-format writes past the weight loaders that mxfp8 needs")
        kv_scales_of(model).settle_cache_type(model, compat.worker_flags().kv_cache_dtype)
        warm_up.prepare_to_serve(model)
        if not runner.model_config.is_draft_model:
            server_info.record(model)
    return result


def fill_dummy_weights(
    original: Callable[..., None], model: Any, *args: Any, **kwargs: Any
) -> None:
    if not is_mxfp8(model):
        original(model, *args, **kwargs)
        return
    state_of(model).initial_vectors = initial_vectors(model)
    # SGLang fills buffers too. Some, as in Gemma 4's tower, are constants that no update restores.
    filled = model.state_dict().keys()
    buffers = [(buffer, buffer.clone()) for name, buffer in model.named_buffers() if name in filled]
    original(model, *args, **kwargs)
    for buffer, values in buffers:
        buffer.copy_(values)
    for _, _, method in quantized_layers(model):
        for weight in method.weights:
            weight.live.fill_randomly()
    finalize.after_loading(model)


def load_weights_directly(
    original: Callable[..., None], model: nn.Module, named_tensors: list[tuple[str, Tensor]]
) -> None:
    if not is_mxfp8(model):
        original(model, named_tensors)
    elif transaction := current_transaction.get():
        transaction.load(model, named_tensors, partial(original, model))
    else:
        require(Feature.UPDATES)
        with PackedGuard(model):
            original(model, named_tensors)


def _load_weights(model: Any, weights: NamedTensors, *args: Any, **kwargs: Any) -> Any:
    """Replaces the model's `load_weights`, which start-up and every update but "direct" call."""
    state = state_of(model)

    def load(tensors: NamedTensors) -> Any:
        return state.load_plain(tensors, *args, **kwargs)

    if transaction := current_transaction.get():
        return transaction.load(model, weights, load)
    if state.loaded:
        require(Feature.UPDATES)
        return load(state.stream.translate(weights))
    result = first_load.load(model, weights, load)
    finalize.after_loading(model)
    return result


def _load_plain(
    scales: KvScales, original: Any, weights: NamedTensors, *args: Any, **kwargs: Any
) -> Any:
    return original(scales.take(weights), *args, **kwargs)


def _read_weight(model: Any, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    quantized = {layer for layer, _, _ in quantized_layers(model)}
    if not name.endswith("bias") and served_as(name.rpartition(".")[0]) in quantized:
        raise ValueError(f"{name} is packed; /weights_checker can compare it with a checkpoint")
    return original(name, *args, **kwargs)
