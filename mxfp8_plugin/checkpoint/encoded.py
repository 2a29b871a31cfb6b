"""An MXFP8 weight that passes for the bfloat16 one that it stands for.

Each model has loading code of its own, which renames, splits and skips tensors, and most of it
knows nothing of scales. Handed one of these under the weight's plain name, it cannot lose them.
Slices stay encoded, so a rank reads only its share and a quantized layer gets the stored bytes.
Any other operation sees the decoded values, which bfloat16 holds exactly.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxfp8_kernels import MXTensor
from mxfp8_kernels.formats import BLOCK, E4M3
from mxfp8_kernels.quantization import check_finite
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.storage import element_shape, plain_scales
from mxfp8_plugin.transfer import row_chunks, upload

_aten = torch.ops.aten
# Operations that cut a tensor along one dimension, and which argument that dimension is.
_CUTS = {
    _aten.slice.Tensor: 1,
    _aten.select.int: 1,
    _aten.unbind.int: 1,
    _aten.split.Tensor: 2,
    _aten.split_with_sizes.default: 2,
}
_DECODE_CHUNK = 1 << 22


class Encoded(Tensor):
    elements: Tensor  # E4M3 [..., K]
    scales: Tensor  # E8M0 bytes [..., ceil(K / 32)]
    label: str  # says in errors where it came from

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, elements: Tensor, scales: Tensor, label: str) -> "Encoded":
        self = Tensor._make_wrapper_subclass(
            cls, elements.shape, dtype=torch.bfloat16, device=elements.device
        )
        self.elements, self.scales, self.label = elements, scales, label
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Encoded({self.label}, {list(self.shape)})"

    def checked(self, device: torch.device) -> MXTensor:
        """On `device`, known to be finite, and with K padded to whole blocks."""
        data = upload(self.elements, device)
        if padding := -data.shape[-1] % BLOCK:
            data = F.pad(data.view(torch.uint8), (0, padding)).view(E4M3)
        q = MXTensor(data, self.scales.to(device))
        try:
            if data.numel():
                check_finite(q)
        except ValueError as error:
            raise CheckpointError(f"{self.label}: {error}") from None
        return q

    def decoded(self, device: torch.device) -> Tensor:
        q = self.checked(device)
        out = torch.empty(q.shape, dtype=torch.bfloat16, device=device)
        step = max(1, _DECODE_CHUNK // max(1, q.shape[-1]))
        rows = (torch.atleast_2d(t).flatten(0, -2).split(step) for t in (out, q.data, q.scales))
        for target, data, scales in zip(*rows, strict=True):
            target.copy_(MXTensor(data, scales).dequantize())
        return out[..., : self.shape[-1]].contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first = args[0]
        if isinstance(first, Encoded):
            if func._schema.is_mutable:
                raise CheckpointError(f"{first.label}: the model's loader changes it in place")
            if not kwargs and (result := first._still_encoded(func, args[1:])) is not None:
                return result
        target = first.device if func is _aten.copy_.default else None
        if target is not None and first.ndim > 1 and first.shape == args[1].shape:
            for rows in row_chunks(len(first), first[:1].numel(), target):  # it may be an embedding
                first[rows].copy_(args[1][rows].decoded(target))
            return first
        args, kwargs = tree_map_only(
            Encoded, lambda tensor: tensor.decoded(target or tensor.device), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def _still_encoded(self, func: Any, rest: Sequence[Any]) -> Any:
        if func in (_aten.detach.default, _aten.alias.default):
            return Encoded(self.elements, self.scales, self.label)
        if func not in _CUTS:
            return None
        dim = rest[_CUTS[func] - 1] if len(rest) >= _CUTS[func] else 0
        if dim % self.ndim < self.ndim - 1:
            elements, scales = func(self.elements, *rest), func(self.scales, *rest)
            if isinstance(elements, Tensor):
                return Encoded(elements, scales, self.label)
            return [Encoded(e, s, self.label) for e, s in zip(elements, scales, strict=True)]
        if func is _aten.slice.Tensor:
            start, stop, step = slice(*(*rest[1:], None, None, None)[:3]).indices(self.shape[-1])
            if step == 1 and start % BLOCK == 0 and stop > start:
                scales = self.scales[..., start // BLOCK : -(-stop // BLOCK)]
                return Encoded(self.elements[..., start:stop], scales, self.label)
        return None


def encode(weight: Tensor, weight_label: str, scales: Tensor, scales_label: str) -> Encoded:
    """Join a stored weight and its stored scales, of any dialect. Raises CheckpointError."""
    try:
        plain = plain_scales(scales, element_shape(weight.dtype, weight.shape))
    except ValueError as error:
        raise CheckpointError(f"{scales_label} {error}") from None
    return Encoded(weight if weight.dtype == E4M3 else weight.view(E4M3), plain, weight_label)
