"""LoRA on quantized linear layers, where it only adds to our result."""

from collections.abc import Callable
from typing import Any

from torch import nn

from mxfp8_plugin.weights import guard


def wrap_for_lora(
    original: Callable[..., None], wrapper: nn.Module, base_layer: Any, *args: Any, **kwargs: Any
) -> None:
    with guard.unguarded(base_layer):  # the wrapper's constructor reads `base_layer.weight`
        original(wrapper, base_layer, *args, **kwargs)
    vars(wrapper).update(guard.guards_of(base_layer))
