"""The method for SGLang's linear layers."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor, nn

from mxfp8_kernels import linear
from mxfp8_kernels.host import BLOCK, warm_up
from mxfp8_plugin.checkpoint.quantized_tensor import QuantizedTensor
from mxfp8_plugin.integration.layers.method import Mxfp8Method, mark_left_out
from mxfp8_plugin.integration.layers.parameters import Shard
from mxfp8_plugin.integration.layers.shapes import check_shape, linear_shape, shard_of
from mxfp8_plugin.policy.rules import Reason
from mxfp8_plugin.runtime.fused import FusedLinear
from mxfp8_plugin.runtime.state import ModelState
from mxfp8_plugin.weights.update.dry_run import current_dry_run


def plain_method(quant_config: Any) -> Any:
    """SGLang's unquantized method, with the `quant_config` that DeepSeek and GLM read from it."""
    method = UnquantizedLinearMethod()
    method.quant_config = quant_config
    return method


# Not an Fp8LinearMethod: SGLang would read the weights as its own format.
class Mxfp8LinearMethod(Mxfp8Method, LinearMethodBase):
    kind = "dense"

    def __init__(self, quant_config: Any, state: ModelState, name: str) -> None:
        super().__init__(quant_config, state, name)
        # Set when the layer cannot be matched to a name in the checkpoint. The layer is then
        # quantized only if the first tensor that it receives is.
        self.follows_first_tensor = False
        self.fused: FusedLinear | None = None  # set by fusion/
        self._lock = threading.Lock()  # some models load from several threads

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        if input_size_per_partition % BLOCK:
            sizes = input_size_per_partition, output_partition_sizes, input_size, output_size
            plain = plain_method(self.quant_config)
            self._leave_unquantized(layer, plain, *sizes, params_dtype, **extra)
            return
        load = partial(self._load, layer, extra["weight_loader"])
        shape = sum(output_partition_sizes), input_size_per_partition
        self._create(layer, {"weight": shape}, load)
        vars(layer.weight).update(output_dim=0, input_dim=1)  # models' loading code looks at these

    def _load(
        self,
        layer: nn.Module,
        upstream_loader: Callable[..., None],
        param: nn.Parameter,
        loaded_weight: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def load(target: nn.Parameter, tensor: Tensor) -> None:
            upstream_loader(target, tensor, *args, **kwargs)

        if param.is_meta:  # a stand-in, which `enclose_models_loader` sent through the model's code
            load(param, loaded_weight)
            return
        with self._lock:
            if self.follows_first_tensor and not isinstance(loaded_weight, QuantizedTensor):
                self.revert_to_unquantized(layer, Reason.STORED)
            self.follows_first_tensor = False
        which = shard_of(args, kwargs)
        expected = linear_shape(layer, which)
        if self.weights:
            name = self.name if which is None else f"{self.name} shard {which}"
            self.weights[0].load(Shard(name, expected, load), loaded_weight)
            return
        if current_dry_run.get():
            check_shape(self.name, loaded_weight.shape, expected, self.state.unpadded_sizes)
        load(param, loaded_weight)

    def enclose_models_loader(self, layer: Any) -> None:
        """A model may wrap our loader in one that calls it for shards, but copies whole weights."""
        weight, theirs = self.weights[0], layer.weight.weight_loader
        if theirs is weight.loader:
            return

        def load(param: nn.Parameter, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
            is_whole = shard_of(args, kwargs) is None
            loader = partial(self._load, layer, theirs) if is_whole else theirs
            loader(param, tensor, *args, **kwargs)

        weight.loader = layer.weight.weight_loader = load

    def revert_to_unquantized(self, layer: Any, reason: Reason) -> None:
        """Leave a layer unquantized after all, before anything is loaded into it."""
        self.weights.pop().release(layer.params_dtype)
        layer.quant_method = plain_method(self.quant_config)
        mark_left_out(layer, reason)

    def apply(self, layer: nn.Module, x: Any, bias: Tensor | None = None) -> Any:
        if self.fused is not None:
            return self.fused(x, bias)
        try:
            return linear(x, self.weights[0].packed(), bias)
        except ValueError as error:  # some models cast x to the weight's type
            raise ValueError(f"{self.name}: {error}") from error

    def warm_up(self, layer: Any, dtype: torch.dtype) -> None:
        weight = self.weights[0].packed()
        for rows in warm_up.dense_row_counts(weight, dtype):
            x = torch.zeros((rows, weight.shape[1]), dtype=dtype, device=weight.data.device)
            for bias in {layer.bias, None}:  # only rank 0 adds a row-parallel layer's bias
                self.apply(layer, x, bias)
