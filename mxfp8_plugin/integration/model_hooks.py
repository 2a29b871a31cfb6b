"""What has to see the whole model, which SGLang does not show to a quantization method."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from mxfp8_kernels.formats import E4M3
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.integration import checkpoints, compat
from mxfp8_plugin.integration.method import Mxfp8Method


@cache
def install() -> None:
    """Runs when an mxfp8 config is first built, so other launches never meet these."""
    compat.wrap("build_model", _build_model)
    compat.wrap("fill_dummy_weights", _fill_dummy_weights)
    compat.wrap("load_weights_directly", _load_weights_directly)


def _build_model(
    original: Callable[..., nn.Module],
    model_config: Any,
    load_config: Any,
    quant_config: Any = None,
) -> nn.Module:
    if quant_config is None or quant_config.get_name() != "mxfp8":
        return original(model_config, load_config, quant_config)
    quant_config.use_checkpoint(checkpoints.read_checkpoint(model_config, load_config))
    quant_config.check_device(model_config.dtype)
    model = original(model_config, load_config, quant_config)
    quant_config.report(model)
    vars(model)["load_weights"] = partial(_load_weights, quant_config.stream, model.load_weights)
    return model


def _load_weights(
    stream: WeightStream,
    original: Any,
    weights: Iterable[tuple[str, Tensor]],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Every route that SGLang has for weights, but "direct", calls the model's `load_weights`."""
    translated = stream.translate(weights)
    return original(list(translated) if isinstance(weights, list) else translated, *args, **kwargs)


def _fill_dummy_weights(
    original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    original(model, *args, **kwargs)
    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), Mxfp8Method):
            for weight in method.weights:
                weight.live.fill_randomly()


def _load_weights_directly(
    original: Callable[..., None], model: nn.Module, named_tensors: list[tuple[str, Tensor]]
) -> None:
    parameters = dict(model.named_parameters())
    for name, tensor in named_tensors:
        if hasattr(parameters.get(name), "is_mxfp8") or tensor.dtype == E4M3:
            raise ValueError(
                f"{name} is quantized, and load_format='direct' would write past its scales; "
                "leave load_format unset"
            )
    original(model, named_tensors)
