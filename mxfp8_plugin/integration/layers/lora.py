"""LoRA on quantized layers.

On a linear layer LoRA only adds to our result. On experts it would run SGLang's own kernels on our
packed weights, so that is refused.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from mxfp8_plugin.integration.layers.method import Mxfp8Method
from mxfp8_plugin.weights import guard


def wrap_for_lora(
    original: Callable[..., None], wrapper: nn.Module, base_layer: Any, *args: Any, **kwargs: Any
) -> None:
    method = vars(base_layer).get("quant_method")
    if not isinstance(method, Mxfp8Method):
        original(wrapper, base_layer, *args, **kwargs)
        return
    if method.kind == "MoE":
        raise ValueError(
            f"{method.name}: mxfp8 does not support LoRA on quantized experts. Leave gate_up_proj "
            "or down_proj out of --lora-target-modules, or set MXFP8_IGNORE=experts"
        )
    with guard.unguarded(base_layer):  # the wrapper's constructor reads `base_layer.weight`
        original(wrapper, base_layer, *args, **kwargs)
    vars(wrapper).update(guard.guards_of(base_layer))
