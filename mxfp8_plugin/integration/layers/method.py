"""What the linear and the MoE method have in common."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from mxfp8_kernels.host import BACKENDS, MXFP8, SWIGLU, Activation
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.parameters import QuantizedWeight
from mxfp8_plugin.policy.rules import Reason
from mxfp8_plugin.runtime.planning import plan_layer
from mxfp8_plugin.runtime.state import ModelState

logger = logging.getLogger(__name__)


def mark_left_out(layer: nn.Module, reason: Reason) -> None:
    """Note on the layer why it stays unquantized, for the start-up log line."""
    vars(layer)["mxfp8_left_out"] = reason


def _from_all_ranks(value: str | None) -> list[str | None]:
    parallel = compat.get("get_parallel")()
    return list(parallel.tp_group.all_gather_object(value)) if parallel.tp_size > 1 else [value]


class Mxfp8Method:
    """Weights are packed as they arrive, so SGLang's hooks around a load only have to check."""

    kind: str
    weight_format = MXFP8

    def __init__(self, quant_config: Any, state: ModelState, name: str) -> None:
        self.quant_config = quant_config  # SGLang's models read this
        self.state = state
        self.name = name
        self.weights: list[QuantizedWeight] = []
        self._started = False

    def _create(
        self,
        layer: nn.Module,
        shapes: dict[str, tuple[int, ...]],
        loader: Callable[..., None],
        activation: Activation = SWIGLU,
        has_bias: bool = False,
    ) -> None:
        """Make the layer's weights, which `shapes` holds by name. The rest describes experts."""
        state, options = self.state, (self.weight_format, activation, has_bias)
        try:
            plans = plan_layer(state, self.kind, list(shapes.values()), _from_all_ranks, *options)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        for (name, shape), plan in zip(shapes.items(), plans, strict=True):
            BACKENDS[plan.backend].part_for(self.kind).start_building(state.dtype)
            kept = self.weight_format.within(shape[-1])  # a rank may keep only part of a group
            self.weights.append(
                QuantizedWeight(layer, name, shape, plan, loader, state.unpadded_sizes, kept)
            )

    def _leave_unquantized(self, layer: Any, method: Any, *args: Any, **kwargs: Any) -> None:
        """Give the layer SGLang's method. K per rank is first known in `create_weights`."""
        mark_left_out(layer, Reason.K_PER_RANK)
        layer.quant_method = method
        method.create_weights(layer, *args, **kwargs)

    def warm_up(self, layer: Any, dtype: torch.dtype) -> None:
        """Run the layer at each batch size that selects another kernel, to compile them all."""
        raise NotImplementedError

    def restore_weights_before_loading(self, layer: nn.Module) -> None:
        self.state.stream.discard_waiting()

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not self.state.in_transaction:  # a transaction does this, and replies with the error
            self.state.stream.finish()
        for weight in self.weights:
            if not weight.is_as_made():
                raise ValueError(
                    f"{self.name} is quantized, but the model replaces or casts its weight. "
                    "MXFP8_IGNORE can leave it unquantized"
                )
            if place := weight.live.first_unwritten():
                raise ValueError(
                    f"{self.name} got no weights, from {place}. Either the checkpoint lacks them, "
                    "or this model or --load-format writes past the layer's weight loader"
                )
        at_start, self._started = not self._started, True
        got_floats = any(weight.got_floats for weight in self.weights)
        if at_start and got_floats and self.state.coverage.serialized:
            logger.warning(
                "%s was quantized as it loaded: part of it is stored unquantized, or the model "
                "rearranges it. MXFP8_IGNORE would keep it as stored",
                self.name,
            )


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Mxfp8Method]]:
    for name, layer in model.named_modules():
        method = vars(layer).get("quant_method")
        # LoRA's wrapper around experts has their method too.
        if isinstance(method, Mxfp8Method) and "base_layer" not in layer._modules:
            yield name, layer, method
