"""One quantized weight as SGLang sees it: parameters on a layer, and loaders on those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mxfp8_kernels import PackedTensor
from mxfp8_kernels.backends.selection import Plan
from mxfp8_kernels.formats import BLOCK
from mxfp8_kernels.quantization import allocate
from mxfp8_plugin.integration.sharding import kept_pieces
from mxfp8_plugin.weights import LiveWeight

# Takes the arguments of a `weight_loader` call that follow the tensor. Returns the shard's name
# for messages, and SGLang's loader with those arguments bound.
BindLoader = Callable[..., tuple[str, Callable[[nn.Parameter, Tensor], None]]]


class QuantizedWeight:
    """Registers `<name>` and `<name>_mxfp8` as the storage, which never moves.

    Checkpoints call the scales `<name>_scale` or `<name>_scale_inv`. Those are empty parameters
    that only carry a loader, so stock code that reads them as its own scales fails at once.
    """

    def __init__(
        self, layer: nn.Module, name: str, shape: tuple[int, ...], plan: Plan, bind: BindLoader
    ) -> None:
        self._layer, self._plan, self._bind, self._shape = layer, plan, bind, shape
        self._names = name, f"{name}_mxfp8"
        self._arrived_shapes: dict[tuple[str, bool], torch.Size] = {}
        self.live = LiveWeight(self.packed)
        storage = allocate(shape, plan, torch.get_default_device())
        self._register(name, storage.data, partial(self._load, False))
        self._register(self._names[1], storage.scales, _refuse_packed_scales)
        for suffix in ("_scale", "_scale_inv"):
            empty = torch.empty((*shape[:-2], 0), dtype=torch.uint8)
            self._register(name + suffix, empty, partial(self._load, True))

    def packed(self) -> PackedTensor:
        parameters: Any = self._layer._parameters
        return PackedTensor(parameters[self._names[0]], parameters[self._names[1]], *self._plan)

    def _register(self, name: str, tensor: Tensor, loader: Callable[..., None]) -> None:
        parameter = nn.Parameter(tensor, requires_grad=False)
        vars(parameter).update(weight_loader=loader, is_mxfp8=True)
        self._layer.register_parameter(name, parameter)

    def _load(
        self, is_scale: bool, param: nn.Parameter, loaded_weight: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        shard, load = self._bind(*args, **kwargs)
        name = f"the scale of {shard}" if is_scale else f"the weight of {shard}"
        tensor, shape = loaded_weight, self._shape
        if is_scale:
            tensor, shape = _scale_bytes(name, tensor), (*shape[:-1], shape[-1] // BLOCK)
        # SGLang's loaders pad or crop a tensor of the wrong size without a word.
        expected = self._arrived_shapes.get((shard, is_scale), tensor.shape)
        if tensor.shape != expected:
            raise ValueError(f"{name} is {list(tensor.shape)}, but was {list(expected)} before")
        try:
            pieces = kept_pieces(load, shape, tensor)
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise ValueError(f"{name}, {list(tensor.shape)}, does not fit: {error}") from error
        receive = self.live.receive_scales if is_scale else self.live.receive_weight
        for piece in pieces:
            receive(name, *piece)
        self._arrived_shapes[shard, is_scale] = tensor.shape


def _scale_bytes(name: str, scales: Tensor) -> Tensor:
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise ValueError(f"{name} is {scales.dtype}, not uint8 or float8_e8m0fnu")
    return scales.view(torch.uint8)


def _refuse_packed_scales(*args: Any, **kwargs: Any) -> None:
    raise ValueError("packed scales cannot be loaded; send floats, or MXFP8 weights and scales")
