"""One quantized weight as SGLang sees it: parameters on a layer, and a loader on those."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxfp8_kernels import PackedTensor, quantize
from mxfp8_kernels.host import MXFP8, Plan, WeightFormat, allocate, device, layout_of, unfolded
from mxfp8_plugin.checkpoint.quantized_tensor import QuantizedTensor, is_block_fp8
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.shapes import Shape, check_shape
from mxfp8_plugin.integration.layers.sharding import kept_pieces
from mxfp8_plugin.weights.guard import unguard
from mxfp8_plugin.weights.live import LiveWeight
from mxfp8_plugin.weights.update.dry_run import current_dry_run, passed_dry_run

logger = logging.getLogger(__name__)


class Shard(NamedTuple):
    """What one call of a `weight_loader` is about."""

    name: str
    shape: Shape | None  # the tensor's expected shape before it is split among ranks
    load: Callable[[nn.Parameter, Tensor], None]  # SGLang's loader with the call's arguments


class QuantizedWeight:
    """Registers the elements as `<name>` and the scales as `<name>_mxfp8`. Neither ever moves.

    The scales have a name that SGLang does not know, so code that expects SGLang's layout fails.
    `unpadded_sizes` are the sizes in the model's config that SGLang may have rounded up.
    """

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        shape: tuple[int, ...],
        plan: Plan,
        loader: Callable[..., None],
        unpadded_sizes: set[int],
        weight_format: WeightFormat = MXFP8,
    ) -> None:
        self._layer, self._plan, self._shape = layer, plan, shape
        self.loader, self._unpadded_sizes = loader, unpadded_sizes
        self.name = name
        self._names = name, f"{name}_mxfp8"
        self._arrived: dict[str, torch.Size] = {}
        self.got_floats = self.got_block_fp8 = self.is_unfolded = False
        storage = allocate(shape, plan, torch.get_default_device(), weight_format)
        self._device = device.describe(storage.data.device)
        self._dtypes = storage.data.dtype, storage.scales.dtype
        self._register(name, storage.data, loader, "elements")
        self._register(self._names[1], storage.scales, _refuse_packed_scales, "scales")
        self.live = LiveWeight(self.packed, weight_format, self._unfold)

    def is_as_made(self) -> bool:
        """Whether the parameters still load through our loader, and the model has cast none."""
        packed = self.packed()
        ours = _leads_to(getattr(packed.data, "weight_loader", None), self.loader)
        return ours and (packed.data.dtype, packed.scales.dtype) == self._dtypes

    def release(self, dtype: torch.dtype) -> None:
        """Make the parameter a 16-bit one in place, since the model may hold a reference to it."""
        unguard(self._layer)
        parameter = self.packed().data
        parameter.data = torch.empty_like(parameter, dtype=dtype)
        vars(parameter).pop("mxfp8_packed", None)
        delattr(self._layer, self._names[1])

    def packed(self) -> PackedTensor:
        parameters: Any = self._layer._parameters
        return PackedTensor(parameters[self._names[0]], parameters[self._names[1]], *self._plan)

    def _unfold(self, reason: str) -> None:
        """Switch to block scales. Only start-up may, before a CUDA graph holds their address."""
        if len(self._shape) == 3 and compat.worker_flags().enable_eplb:
            raise ValueError(
                f"{reason}. --enable-eplb moves experts between ranks, so they must all be served "
                "alike: set MXFP8_COMPUTE=exact or weight-only, or name the layer in MXFP8_IGNORE"
            )
        live = self.packed()
        self._plan = unfolded(self._device, self._plan, self._shape)
        live.scales.data = layout_of(*self._plan).new_scales(self._shape, live.scales.device)
        self._dtypes, self.is_unfolded = (live.data.dtype, live.scales.dtype), True
        logger.warning("%s. It is served in exact compute, which is slower", reason)

    def _register(self, name: str, tensor: Tensor, loader: Callable[..., None], part: str) -> None:
        parameter = nn.Parameter(tensor, requires_grad=False)
        vars(parameter).update(weight_loader=loader, mxfp8_packed=part)
        self._layer.register_parameter(name, parameter)

    def load(self, shard: Shard, loaded_weight: Tensor) -> None:
        dry_run = current_dry_run.get()
        with dry_run.errors_recorded() if dry_run else nullcontext():
            self._load(shard, loaded_weight)

    def _load(self, shard: Shard, loaded_weight: Tensor) -> None:
        source = f" ({loaded_weight.label})" if isinstance(loaded_weight, QuantizedTensor) else ""
        name = f"the weight of {shard.name}{source}"
        if shard.name in self._arrived:
            check_shape(name, loaded_weight.shape, self._arrived[shard.name], set())
        else:
            check_shape(name, loaded_weight.shape, shard.shape, self._unpadded_sizes)
        try:
            pieces = kept_pieces(shard.load, self._shape, loaded_weight)
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{name}, {list(loaded_weight.shape)}, cannot load: {error}"
            ) from error
        if dry_run := current_dry_run.get():
            for piece in pieces:
                dry_run.packed_write(self.live, name, *piece)
            return
        for piece in pieces:
            self.live.receive(name, *piece, checked=passed_dry_run.get())
            self.got_floats = self.got_floats or not _was_mxfp8(piece.values)
            self.got_block_fp8 = self.got_block_fp8 or is_block_fp8(piece.values)
        self._arrived[shard.name] = loaded_weight.shape


def _leads_to(loader: Any, ours: Callable[..., None]) -> bool:
    """Some models wrap a loader in one that first cuts the tensor into the layer's shards."""
    cells = getattr(loader, "__closure__", None) or ()
    return loader is ours or any(cell.cell_contents is ours for cell in cells)


def _was_mxfp8(values: Tensor) -> bool:
    """Also true of weights that a model dequantized to join them, which requantize exactly."""
    if isinstance(values, QuantizedTensor):
        return True
    return torch.equal(quantize(values[:1]).dequantize(), values[:1].float())


def _refuse_packed_scales(*args: Any, **kwargs: Any) -> None:
    raise ValueError("packed scales cannot be loaded; send floats, or MXFP8 weights and scales")
