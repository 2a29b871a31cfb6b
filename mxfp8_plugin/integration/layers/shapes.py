"""The shapes that a layer's tensors should have. SGLang's loaders pad or crop silently."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from torch import Tensor, nn

from mxfp8_kernels.host import BLOCK
from mxfp8_plugin.integration import compat

Shape = tuple[int, ...]


def shard_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A linear layer's loader takes one optional argument, under several names."""
    return next(iter((*args, *kwargs.values())), None)


def linear_shape(layer: Any, shard: object) -> Shape | None:
    """The shape of this shard in a checkpoint, or None for a subclass that may lay it out anew."""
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


def expert_shape(layer: Any, shard: object) -> Shape | None:
    if layer.use_presharded_weights or shard not in ("w1", "w2", "w3", "w13"):
        return None
    whole = layer.intermediate_size_per_partition * layer.moe_tp_size * (2 if shard == "w13" else 1)
    return (layer.hidden_size, whole) if shard == "w2" else (whole, layer.hidden_size)


def check_shape(name: str, shape: Shape, expected: Shape | None, unpadded: set[int]) -> None:
    """`unpadded` are the sizes in the model's config, which SGLang may have rounded up."""
    if expected is None or shape == expected:
        return
    step = BLOCK * compat.get("get_parallel")().tp_size
    if len(shape) != len(expected) or not all(
        size == full or (size in unpadded and 0 < full - size < step)
        for size, full in zip(shape, expected, strict=True)
    ):
        raise ValueError(f"{name} is {list(shape)}, but the model needs {list(expected)}")


@contextmanager
def plain_layers_checked(model: nn.Module, unpadded: set[int]) -> Iterator[None]:
    """In this context, the loaders of biases and unquantized weights check shapes too."""

    def load(
        name: str,
        layer: Any,
        upstream_loader: Callable[..., None],
        param: nn.Parameter,
        loaded_weight: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(layer, LinearBase):
            expected = linear_shape(layer, shard_of(args, kwargs))
            expected = expected and expected[: param.ndim]
            if expected and param.ndim == 3:  # Mamba keeps a convolution in a linear layer
                expected = (expected[0], *param.shape[1:])
        else:
            one_expert = loaded_weight.ndim == 2 and param.ndim == 3
            shard = kwargs.get("shard_id", next(iter(args[1:]), None))
            expected = expert_shape(layer, shard) if one_expert else None
        check_shape(name, loaded_weight.shape, expected, unpadded)
        upstream_loader(param, loaded_weight, *args, **kwargs)

    wrapped = []
    for prefix, layer in model.named_modules():
        if isinstance(layer, LinearBase | FusedMoE):
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                attributes = vars(parameter)
                loader = attributes.get("weight_loader")
                ours = "mxfp8_packed" in attributes
                if loader and not ours and loader == getattr(layer, "weight_loader", None):
                    wrapped.append((attributes, loader))
                    attributes["weight_loader"] = partial(load, name, layer, loader)
    try:
        yield
    finally:
        for attributes, loader in wrapped:
            attributes["weight_loader"] = loader
