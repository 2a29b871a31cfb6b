"""What has to see the whole model, which SGLang does not show to a quantization method."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from mxfp8_kernels.formats import E4M3
from mxfp8_plugin.integration import checkpoints, compat, review

NamedTensors = Iterable[tuple[str, Tensor]]

# As ModelOpt, Quark and compressed-tensors name a KV-cache scale.
_KV_SCALE = re.compile(r"(.*?)\.(?:([kv])_proj\.(?:[kv]|output)|([kv]))_scale")


@cache
def install() -> None:
    """Runs when an mxfp8 config is first built, so other launches never meet these."""
    compat.wrap("model_class", _model_class)
    compat.wrap("build_model", _build_model)
    compat.wrap("fill_dummy_weights", _fill_dummy_weights)
    compat.wrap("load_weights_directly", _load_weights_directly)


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
) -> nn.Module:
    if quant_config is None or quant_config.get_name() != "mxfp8":
        return original(model_config, load_config, quant_config)
    manifest = checkpoints.read_checkpoint(model_config, load_config)
    quant_config.use_checkpoint(manifest, model_config.hf_config.to_dict())
    quant_config.check_device(model_config.dtype)
    model = original(model_config, load_config, quant_config)
    review.review(model, quant_config)
    vars(model)["mxfp8_config"] = quant_config
    vars(model)["load_weights"] = partial(_load_weights, model, model.load_weights)
    return model


def _load_weights(
    model: Any, original: Any, weights: NamedTensors, *args: Any, **kwargs: Any
) -> Any:
    """Every route that SGLang has for weights, but "direct", calls the model's `load_weights`."""
    translated = _without_kv_scales(model, model.mxfp8_config.stream.translate(weights))
    result = original(
        list(translated) if isinstance(weights, list) else translated, *args, **kwargs
    )
    review.after_loading(model, model.mxfp8_config)
    return result


def _without_kv_scales(model: nn.Module, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Load those here: many models' own code does not know their names, and drops them."""
    for name, tensor in weights:
        if tensor.numel() == 1 and (match := _KV_SCALE.fullmatch(name)):
            try:
                scale = model.get_parameter(f"{match[1]}.attn.{match[2] or match[3]}_scale")
            except AttributeError:
                pass  # the model names it otherwise, or this pipeline rank does not hold it
            else:
                scale.data.fill_(tensor.item())
                continue
        yield name, tensor


def _fill_dummy_weights(
    original: Callable[..., None], model: Any, *args: Any, **kwargs: Any
) -> None:
    original(model, *args, **kwargs)
    for _, _, method in review.quantized_layers(model):
        for weight in method.weights:
            weight.live.fill_randomly()
    if hasattr(model, "mxfp8_config"):
        review.after_loading(model, model.mxfp8_config)


def _load_weights_directly(
    original: Callable[..., None], model: nn.Module, named_tensors: list[tuple[str, Tensor]]
) -> None:
    quantized = {name for name, _, _ in review.quantized_layers(model)}
    for name, tensor in named_tensors if quantized else ():
        in_quantized_layer = name.rpartition(".")[0] in quantized and not name.endswith("bias")
        if in_quantized_layer or tensor.dtype == E4M3:
            raise ValueError(
                f"{name} is quantized, and load_format='direct' would write past its scales; "
                "leave load_format unset"
            )
    original(model, named_tensors)
