"""The method for SGLang's linear layers."""

import threading
from typing import Any

import torch
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor, nn

from mxfp8_kernels import linear
from mxfp8_kernels.formats import BLOCK
from mxfp8_plugin.checkpoint.encoded import Encoded
from mxfp8_plugin.coverage import STORED_UNQUANTIZED
from mxfp8_plugin.integration.method import Mxfp8Method, Planner, mark_left_out
from mxfp8_plugin.integration.parameters import Shard


def _stored_shape(layer: Any, shard: object) -> tuple[int, int] | None:
    """The shape of a checkpoint's tensor for this shard. Models' own subclasses may differ."""
    if getattr(layer, "use_presharded_weights", False):
        return None
    rows: dict[object, int] = {}
    if type(layer) is QKVParallelLinear:
        rows["q"] = layer.total_num_heads * layer.head_size
        rows["k"] = layer.total_num_kv_heads * layer.head_size
        rows["v"] = layer.total_num_kv_heads * layer.v_head_size
        rows[None] = sum(rows.values())
    elif type(layer) is MergedColumnParallelLinear:
        rows = {**dict(enumerate(layer.output_sizes)), None: layer.output_size}
    elif type(layer) in (ColumnParallelLinear, RowParallelLinear, ReplicatedLinear):
        rows[None] = layer.output_size
    return (rows[shard], layer.input_size) if shard in rows else None


# Not an Fp8LinearMethod: SGLang would read the weights as its own format.
class Mxfp8LinearMethod(Mxfp8Method, LinearMethodBase):
    kind = "dense"

    def __init__(self, quant_config: Planner, name: str) -> None:
        super().__init__(quant_config, name)
        # Set if the checkpoint's name for the layer is not known: then what arrives shows how it
        # is stored.
        self.follows_first_tensor = False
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
            self._leave_unquantized(layer, UnquantizedLinearMethod(), *sizes, params_dtype, **extra)
            return
        stock_loader = extra["weight_loader"]

        def load(param: nn.Parameter, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> None:
            with self._lock:
                if self.follows_first_tensor and not isinstance(loaded_weight, Encoded):
                    self.hand_back(layer, STORED_UNQUANTIZED)
                self.follows_first_tensor = False
            if not self.weights:
                stock_loader(param, loaded_weight, *args, **kwargs)
                return
            which = next(iter((*args, *kwargs.values())), None)
            shard = Shard(
                self.name if which is None else f"{self.name} shard {which}",
                _stored_shape(layer, which),
                lambda stand_in, tensor: stock_loader(stand_in, tensor, *args, **kwargs),
            )
            self.weights[0].load(shard, loaded_weight)

        self._create(layer, "weight", (sum(output_partition_sizes), input_size_per_partition), load)
        vars(layer.weight).update(output_dim=0, input_dim=1)  # models' loading code looks at these

    def hand_back(self, layer: Any, reason: str) -> None:
        """Leave a layer unquantized after all, before anything is loaded into it."""
        self.weights.pop().release(layer.params_dtype)
        layer.quant_method = UnquantizedLinearMethod()
        mark_left_out(layer, reason)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.weights[0].packed(), bias)
