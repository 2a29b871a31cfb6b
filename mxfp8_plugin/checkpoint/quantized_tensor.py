"""A tensor subclass that holds a quantized weight and its scales, but acts as bfloat16.

Each SGLang model has its own loading code, which renames, splits and skips tensors, and most of
that code knows nothing of scales. Given a `QuantizedTensor` under the weight's plain name, the code
cannot separate the weight from its scales. Slices stay quantized, so a rank reads only its shard
and a quantized layer receives the stored bytes. Any other operation sees the dequantized values,
which bfloat16 holds exactly unless their scales are floats.

"Block FP8" is FP8 with a float scale for each block of 128 x 128 or 32 x 32, as DeepSeek, GLM and
Qwen publish it. A quantized layer rounds it to MXFP8.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxfp8_kernels import MXTensor, quantize
from mxfp8_kernels.host import (
    BLOCK,
    E4M3,
    MXFP8,
    Rows,
    WeightFormat,
    as_factors,
    check_finite,
    check_four_bit,
    dequantize_rows,
    elements_per_item,
)
from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.storage import (
    element_shape,
    four_bit_format,
    is_four_bit,
    plain_scales,
)
from mxfp8_plugin.checkpoint.transfer import row_chunks, upload

_aten = torch.ops.aten
# Operations that slice along one dimension, and the position of their `dim` argument.
_SPLITTING_OPS = {
    _aten.slice.Tensor: 1,
    _aten.select.int: 1,
    _aten.unbind.int: 1,
    _aten.split.Tensor: 2,
    _aten.split_with_sizes.default: 2,
}
_DEQUANTIZE_CHUNK = 1 << 22
_BLOCK_FP8 = WeightFormat(E4M3, torch.float32)


class QuantizedTensor(Tensor):
    elements: Tensor  # E4M3 [..., K], or 4-bit elements packed as `pack_weight_only` takes them
    scales: Tensor  # [..., ceil(K / 32)]: E8M0 bytes, or floats for INT4 and block FP8
    label: str  # the file and name, for error messages

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, elements: Tensor, scales: Tensor, label: str) -> "QuantizedTensor":
        shape = *elements.shape[:-1], elements.shape[-1] * elements_per_item(elements.dtype)
        self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.bfloat16, device=elements.device
        )
        self.elements, self.scales, self.label = elements, scales, label
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.label}, {list(self.shape)})"

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat(self.elements.dtype, self.scales.dtype)

    def rows(self, device: torch.device) -> Rows:
        """The elements and scales on `device`, as 2-D tensors with K padded to whole blocks."""
        data = torch.atleast_2d(upload(self.elements, device)).flatten(0, -2)
        if padding := -self.shape[-1] % BLOCK:
            data = F.pad(data.view(torch.uint8), (0, padding)).view(E4M3)
        return Rows(data, torch.atleast_2d(upload(self.scales, device)).flatten(0, -2))

    def checked(self, device: torch.device) -> Rows:
        """Like `rows`, but raises CheckpointError unless every value is finite."""
        data, scales = rows = self.rows(device)
        if is_block_fp8(self):  # `encode` has checked its scales
            scales = torch.zeros_like(scales, dtype=torch.uint8)
        try:
            if data.numel():
                check_finite(MXTensor(data, scales)) if data.dtype == E4M3 else check_four_bit(rows)
        except ValueError as error:
            raise CheckpointError(f"{self.label}: {error}") from None
        return rows

    def dequantized(self, device: torch.device) -> Tensor:
        (data, scales), k = self.checked(device), self.shape[-1]
        out = torch.empty((len(data), k), dtype=torch.bfloat16, device=device)
        step = max(1, _DEQUANTIZE_CHUNK // max(1, k))
        for start in range(0, len(out) if k else 0, step):
            part = slice(start, start + step)
            out[part] = dequantize_rows(Rows(data[part], scales[part]))[:, :k]
        return out.view(self.shape)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first = args[0]
        if isinstance(first, QuantizedTensor):
            if func._schema.is_mutable:
                raise CheckpointError(f"{first.label}: the model's loader changes it in place")
            if not kwargs and (result := first._without_dequantizing(func, args[1:])) is not None:
                return result
        if func is _aten.cat.default and not kwargs and (joined := _joined(*args)) is not None:
            return joined
        target = first.device if func is _aten.copy_.default else None
        if target is not None and first.ndim > 1 and first.shape == args[1].shape:
            for rows in row_chunks(len(first), first[:1].numel(), target):  # an embedding is large
                first[rows].copy_(args[1][rows].dequantized(target))
            return first
        args, kwargs = tree_map_only(
            QuantizedTensor,
            lambda tensor: tensor.dequantized(target or tensor.device),
            (args, kwargs or {}),
        )
        return func(*args, **kwargs)

    def _without_dequantizing(self, func: Any, rest: Sequence[Any]) -> Any:
        """The result of `func` without dequantizing, or None if that is not possible."""
        if func in (_aten.detach.default, _aten.alias.default):
            return QuantizedTensor(self.elements, self.scales, self.label)
        if func is _aten.clone.default and is_block_fp8(self):  # bfloat16 would round it
            return moved(self, self.device, copy=True)
        if func not in _SPLITTING_OPS:
            return None
        dim = rest[_SPLITTING_OPS[func] - 1] if len(rest) >= _SPLITTING_OPS[func] else 0
        if dim % self.ndim < self.ndim - 1:
            elements, scales = func(self.elements, *rest), func(self.scales, *rest)
            if isinstance(elements, Tensor):
                return QuantizedTensor(elements, scales, self.label)
            return [
                QuantizedTensor(e, s, self.label) for e, s in zip(elements, scales, strict=True)
            ]
        if func is _aten.slice.Tensor:
            start, stop, step = slice(*(*rest[1:], None, None, None)[:3]).indices(self.shape[-1])
            per_item = elements_per_item(self.elements.dtype)
            whole = start % BLOCK == 0 and (per_item == 1 or stop % BLOCK == 0)
            if step == 1 and whole and stop > start:
                elements = self.elements[..., start // per_item : stop // per_item]
                scales = self.scales[..., start // BLOCK : -(-stop // BLOCK)]
                return QuantizedTensor(elements, scales, self.label)
        return None


def is_block_fp8(tensor: Tensor) -> TypeGuard[QuantizedTensor]:
    return isinstance(tensor, QuantizedTensor) and tensor.weight_format == _BLOCK_FP8


def transposed_blocks(stack: QuantizedTensor) -> QuantizedTensor:
    """The transpose of block FP8, which is block FP8 too, because its blocks are square."""
    scales = stack.scales[..., ::BLOCK, :].mT.repeat_interleave(BLOCK, -2)
    return QuantizedTensor(stack.elements.mT, scales[..., : stack.shape[-1], :], stack.label)


def _joined(parts: Sequence[Tensor], dim: int = 0) -> QuantizedTensor | None:
    """Concatenate block FP8 as it is, because bfloat16 would round it. None for anything else."""
    quantized = [p for p in parts if isinstance(p, QuantizedTensor) and p.elements.dtype == E4M3]
    if len(quantized) < len(parts) or not any(map(is_block_fp8, quantized)):
        return None
    if (dim + 1) % parts[0].ndim == 0:
        return None
    return QuantizedTensor(
        torch.cat([part.elements for part in quantized], dim),
        torch.cat([as_factors(part.scales) for part in quantized], dim),
        " and ".join(part.label for part in quantized),
    )


def as_served(rows: Rows) -> Rows:
    """Round block FP8 to MXFP8, as the converter does. Any other format is served as it is."""
    if rows.data.dtype != E4M3 or rows.scales.dtype == torch.uint8:
        return rows
    q = quantize(dequantize_rows(rows))
    return Rows(q.data, q.scales)


class Transposed(Tensor):
    """A quantized stack of experts that appears as [experts, K, N].

    Some models transpose each stack as they load it. That gives them the `QuantizedTensor` back.
    """

    stack: QuantizedTensor

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, stack: QuantizedTensor) -> "Transposed":
        experts, n, k = stack.shape
        self = Tensor._make_wrapper_subclass(
            cls, (experts, k, n), dtype=stack.dtype, device=stack.device
        )
        self.stack = stack
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Transposed({self.stack})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is _aten.transpose.int and {dim % 3 for dim in args[1:]} == {1, 2}:
            return args[0].stack.detach()
        args, kwargs = tree_map_only(Transposed, lambda t: t.stack.mT, (args, kwargs or {}))
        return func(*args, **kwargs)


def stored(tensor: Tensor) -> Tensor:
    """The plain tensor whose memory holds this tensor's elements."""
    tensor = tensor.stack if isinstance(tensor, Transposed) else tensor
    return tensor.elements if isinstance(tensor, QuantizedTensor) else tensor


def moved(tensor: Tensor, device: torch.device, copy: bool) -> Tensor:
    """Like `Tensor.to`, but a `QuantizedTensor` stays quantized."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor.to(device, copy=copy)
    elements, scales = (t.to(device, copy=copy) for t in (tensor.elements, tensor.scales))
    return QuantizedTensor(elements, scales, tensor.label)


def encode(weight: Tensor, weight_label: str, scales: Tensor, scales_label: str) -> QuantizedTensor:
    """Combine a stored weight with its stored scales, in any dialect. Raises CheckpointError."""
    shape = element_shape(weight.dtype, weight.shape)
    try:
        if not is_four_bit(weight.dtype):
            weight_format, plain = MXFP8, plain_scales(scales, shape)
        else:
            weight_format = four_bit_format(weight.dtype, shape, scales.dtype, scales.shape)
            plain = scales.view(weight_format.scales).repeat_interleave(
                weight_format.group // BLOCK, -1
            )
    except ValueError as error:
        raise CheckpointError(f"{scales_label} {error}") from None
    items = weight if weight.dtype == weight_format.items else weight.view(weight_format.items)
    return QuantizedTensor(items, plain, weight_label)
