"""The method for SGLang's linear layers."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor, nn

from mxfp8_kernels import linear
from mxfp8_kernels.formats import BLOCK
from mxfp8_plugin.integration.method import Mxfp8Method


# Not an Fp8LinearMethod: SGLang would read the weights as its own format.
class Mxfp8LinearMethod(Mxfp8Method, LinearMethodBase):
    kind = "dense"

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
            self._leave_unquantized(layer, UnquantizedLinearMethod(), *sizes, params_dtype, **extra)
            return
        stock_loader = extra["weight_loader"]

        def bind(*args: Any, **kwargs: Any) -> tuple[str, Callable[[nn.Parameter, Tensor], None]]:
            shard = "".join(f" shard {s}" for s in (*args, *kwargs.values()) if s is not None)
            return self.name + shard, lambda param, x: stock_loader(param, x, *args, **kwargs)

        self._create(
            layer, {"weight": (sum(output_partition_sizes), input_size_per_partition)}, bind
        )

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.weights[0].packed(), bias)
