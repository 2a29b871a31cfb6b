"""What has to see the whole model, which SGLang does not show to a quantization method."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from mxfp8_plugin.integration import compat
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
    quant_config.check_device(model_config.dtype)
    model = original(model_config, load_config, quant_config)
    quant_config.report(model)
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and parameter.itemsize > 1 and not hasattr(parameter, "is_mxfp8"):
            loader = getattr(parameter, "weight_loader", compat.get("default_weight_loader"))
            vars(parameter)["weight_loader"] = partial(_load_unquantized, name, loader)
    return model


def _load_unquantized(
    name: str,
    loader: Callable[..., Any],
    param: nn.Parameter,
    loaded_weight: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The stock loader would cast FP8 to the parameter's type, and lose the scales."""
    if loaded_weight.itemsize == 1:
        raise ValueError(f"{name} is served unquantized, but arrived as {loaded_weight.dtype}")
    return loader(param, loaded_weight, *args, **kwargs)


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
    for name, _ in named_tensors:
        if hasattr(parameters.get(name), "is_mxfp8"):
            raise ValueError(
                f"{name} is quantized, and load_format='direct' would write past its scales; "
                "leave load_format unset"
            )
    original(model, named_tensors)
