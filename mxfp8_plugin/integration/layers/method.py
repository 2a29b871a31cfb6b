"""What the linear and the MoE method have in common."""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from mxfp8_kernels.backends.registry import Plan
from mxfp8_kernels.core.packed import MXFP8, WeightFormat
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.integration.layers.parameters import QuantizedWeight
from mxfp8_plugin.integration.updates.transaction import current_transaction
from mxfp8_plugin.policy.coverage import Coverage
from mxfp8_plugin.policy.rules import Reason
from mxfp8_plugin.weights.update.architecture import Architecture

logger = logging.getLogger(__name__)


class Planner(Protocol):
    architecture: Architecture
    coverage: Coverage
    stream: WeightStream
    unpadded_sizes: set[int]

    def plan(
        self, kind: str, shape: tuple[int, ...] | None, weight_format: WeightFormat = MXFP8
    ) -> Plan:
        """How such weights are served. Raises ValueError if they cannot be."""


def mark_left_out(layer: nn.Module, reason: Reason) -> None:
    """For the log line, which is written from the finished model."""
    vars(layer)["mxfp8_left_out"] = reason


class Mxfp8Method:
    """Weights are packed as they arrive, so the hooks only check, and may run again."""

    kind: str
    weight_format = MXFP8

    def __init__(self, quant_config: Planner, name: str) -> None:
        self.quant_config = quant_config
        self.name = name
        self.weights: list[QuantizedWeight] = []
        self._started = False

    def _create(
        self, layer: nn.Module, name: str, shape: tuple[int, ...], loader: Callable[..., None]
    ) -> None:
        try:
            plan = self.quant_config.plan(self.kind, shape, self.weight_format)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        unpadded = self.quant_config.unpadded_sizes
        weight_format = self.weight_format.within(shape[-1])  # a rank may keep only part of a group
        self.weights.append(
            QuantizedWeight(layer, name, shape, plan, loader, unpadded, weight_format)
        )

    def _leave_unquantized(self, layer: Any, method: Any, *args: Any, **kwargs: Any) -> None:
        """Hand the layer over. Its shard's size is not known before `create_weights`."""
        mark_left_out(layer, Reason.K_PER_RANK)
        layer.quant_method = method
        method.create_weights(layer, *args, **kwargs)

    def warm_up(self, layer: Any, dtype: torch.dtype) -> None:
        """Run once in every size class."""
        raise NotImplementedError

    def restore_weights_before_loading(self, layer: nn.Module) -> None:
        self.quant_config.stream.discard_waiting()

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if current_transaction.get() is None:  # else the route does it, and reports the fault
            self.quant_config.stream.finish()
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
        if at_start and got_floats and self.quant_config.coverage.serialized:
            logger.warning(
                "%s was quantized as it loaded: part of it is stored unquantized, or the model "
                "rearranges it. MXFP8_IGNORE would keep it as stored",
                self.name,
            )
