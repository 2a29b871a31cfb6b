"""The quantizers. torch.compile sees each as one opaque operator, so the bytes do not change."""

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.core import device
from mxfp8_kernels.formats import BLOCK, E4M3, FLOAT_DTYPES, ROUNDINGS, FoldedTensor, MXTensor
from mxfp8_kernels.triton import quantize as kernels

_GROUP_SIZES = (32, 64, 96, 128)


def has_kernel(x: Tensor) -> bool:
    """Whether our Triton quantizers can run on x. If not, the reference does."""
    return device.describe(x.device).sm >= 80 and x.numel() > 0


def check_floats(x: Tensor, multiple: int) -> None:
    if hasattr(x, "device_mesh"):  # importing DTensor itself would be slow
        raise ValueError("cannot quantize a DTensor; pass its full_tensor() or to_local()")
    if x.dtype not in FLOAT_DTYPES:
        raise ValueError(f"can quantize bfloat16, float16 or float32, not {x.dtype}")
    if x.ndim == 0 or x.shape[-1] == 0 or x.shape[-1] % multiple:
        raise ValueError(
            f"the last size must be a positive multiple of {multiple}: shape is {list(x.shape)}"
        )


def quantize(w: Tensor, rounding: str = "rceil") -> MXTensor:
    """Quantize w [..., K] in blocks of 32 along K. The bytes are the same on every device.

    "rceil" takes the smallest scale under which the block fits. "floor" is the OCP rule, which
    clips by up to 12.5%. Elements round to nearest even. A zero block gets scale byte 0. So does a
    block too small for a scale of its own, and its values are kept as multiples of 2^-136. A block
    that holds Inf or NaN becomes all NaN: scale byte 255, elements 0x7F.
    """
    if rounding not in ROUNDINGS:
        raise ValueError(f"unknown rounding {rounding!r}; use {' or '.join(ROUNDINGS)}")
    check_floats(w, BLOCK)
    if torch.compiler.is_compiling():
        return MXTensor(*_quantize_op(w.detach(), rounding))
    implementation = kernels.quantize if has_kernel(w) else reference.quantize
    return implementation(w.detach().contiguous(), rounding)


def dequantize(q: MXTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The same as `q.dequantize(dtype)`."""
    return q.dequantize(dtype)


def fold(q: MXTensor) -> FoldedTensor:
    """Move the block scales into the elements' exponents, leaving one power of two per row.

    Only elements under about 2^-14 of their row's largest can change, and by at most 2^-17.8 of
    it. A row that holds NaN becomes all NaN.
    """
    if torch.compiler.is_compiling():
        return FoldedTensor(*_fold_op(q.data.detach(), q.scales))
    q = MXTensor(q.data.contiguous(), q.scales.contiguous())
    return kernels.fold(q) if has_kernel(q.data) else reference.fold(q)


def per_token_group_quant(
    x: Tensor, group_size: int = 128, column_major_scales: bool = False, ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """E4M3 values [rows, K] and float32 scales [rows, K / group_size] for x [rows, K].

    A scale is max(the group's largest magnitude, 1e-10) / 448, rounded up to a power of two if
    `ue8m0`. A group that holds Inf or NaN becomes all NaN. `column_major_scales` changes the
    scales' strides, not their shape. Safe under CUDA graph capture.
    """
    if group_size not in _GROUP_SIZES:
        raise ValueError(f"group_size must be one of {_GROUP_SIZES}, not {group_size}")
    if x.ndim != 2:
        raise ValueError(f"x must be [rows, K], not {list(x.shape)}")
    check_floats(x, group_size)
    x = x.detach().contiguous()
    if torch.compiler.is_compiling():
        values, scales = _groups_op(x, group_size, column_major_scales, ue8m0)
        return values, scales
    scales = _group_scales(x, group_size, column_major_scales)
    if has_kernel(x):
        return kernels.quantize_groups(x, scales, ue8m0), scales
    values, computed = reference.quantize_groups(x, group_size, ue8m0)
    return values, scales.copy_(computed)


def _group_scales(x: Tensor, group_size: int, by_columns: bool) -> Tensor:
    rows, groups = x.shape[0], x.shape[1] // group_size
    if by_columns:
        return torch.empty((groups, rows), dtype=torch.float32, device=x.device).t()
    return torch.empty((rows, groups), dtype=torch.float32, device=x.device)


@torch.library.custom_op("mxfp8::quantize", mutates_args=())
def _quantize_op(w: Tensor, rounding: str) -> tuple[Tensor, Tensor]:
    q = quantize(w, rounding)
    return q.data, q.scales


@torch.library.custom_op("mxfp8::fold", mutates_args=())
def _fold_op(data: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    folded = fold(MXTensor(data, scales))
    return folded.data, folded.scales


@torch.library.custom_op("mxfp8::per_token_group_quant", mutates_args=())
def _groups_op(x: Tensor, size: int, by_columns: bool, ue8m0: bool) -> tuple[Tensor, Tensor]:
    return per_token_group_quant(x, size, by_columns, ue8m0)


def _elements_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=E4M3)


_quantize_op.register_fake(
    lambda w, _: (
        _elements_like(w),
        w.new_empty((*w.shape[:-1], w.shape[-1] // BLOCK), dtype=torch.uint8),
    )
)
_fold_op.register_fake(
    lambda data, _: (_elements_like(data), data.new_empty(data.shape[:-1], dtype=torch.float32))
)
_groups_op.register_fake(
    lambda x, size, by_columns, _: (_elements_like(x), _group_scales(x, size, by_columns))
)
