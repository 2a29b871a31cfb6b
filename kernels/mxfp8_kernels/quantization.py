"""From floats to MXFP8, and from MXFP8 to what a backend reads."""

import torch
from torch import Tensor

from mxfp8_kernels import device, reference
from mxfp8_kernels.backends.selection import Plan, select
from mxfp8_kernels.formats import (
    BLOCK,
    E4M3_NAN,
    E8M0_NAN,
    FLOAT_DTYPES,
    MXFP8,
    ROUNDINGS,
    FoldedTensor,
    MXTensor,
    PackedTensor,
    Packing,
    layout_for,
    write_rows,
)
from mxfp8_kernels.layouts import Rows, elements_per_item, layout_of, row_spans
from mxfp8_kernels.triton import quantize as kernels

_GROUP_SIZES = (32, 64, 96, 128)
_LARGEST_SAFE_SCALE = 246  # 448 times the next is over 2^128


def _has_kernel(x: Tensor) -> bool:
    return device.describe(x.device).sm >= 80 and x.numel() > 0


def _check_floats(x: Tensor, multiple: int) -> None:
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
    _check_floats(w, BLOCK)
    implementation = kernels.quantize if _has_kernel(w) else reference.quantize
    return implementation(w.detach().contiguous(), rounding)


def dequantize(q: MXTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The same as `q.dequantize(dtype)`."""
    return q.dequantize(dtype)


def fold(q: MXTensor) -> FoldedTensor:
    """Move the block scales into the elements' exponents, leaving one power of two per row.

    Only elements under about 2^-14 of their row's largest can change, and by at most 2^-17.8 of
    it. A row that holds NaN becomes all NaN.
    """
    q = MXTensor(q.data.contiguous(), q.scales.contiguous())
    return kernels.fold(q) if _has_kernel(q.data) else reference.fold(q)


def encode_rows(q: MXTensor, weight: PackedTensor) -> Rows:
    """Finite q [rows, K] as `write_rows` takes it for this weight. It may share q's memory."""
    if weight.compute != "folded":
        return Rows(q.data, q.scales)
    if layout_for(weight).row_multiple > 1:
        return reference.fold_blocks(q)
    folded = fold(q)
    return Rows(folded.data, folded.scales[:, None])


def allocate(
    shape: tuple[int, ...], plan: Plan, where: torch.device, packing: Packing = MXFP8
) -> PackedTensor:
    """Zero weights, for `write_rows`. Another packing needs a plan from `weight_only.plan_for`."""
    *rows, k = shape
    items = (*rows, k // elements_per_item(packing.items))
    if packing == MXFP8:
        scales = layout_of(*plan).new_scales(shape, where)
    else:
        scales = torch.zeros((*rows, k // packing.group), dtype=packing.scales, device=where)
    return PackedTensor(torch.zeros(items, dtype=packing.items, device=where), scales, *plan)


def check_finite(q: MXTensor) -> None:
    """Raise ValueError if q holds NaN, or a value past float32. Waits for the device."""
    largest_scale = q.scales.max().item()
    if largest_scale == E8M0_NAN:
        raise ValueError("a scale is NaN (byte 255): the source held NaN or Inf, or is damaged")
    # NaN is the largest byte both as signed (0x7F) and as unsigned (0xFF).
    if (q.data.view(torch.int8).max() == E4M3_NAN) | (q.data.view(torch.uint8).max() == 0xFF):
        raise ValueError("an element is NaN")
    if largest_scale > _LARGEST_SAFE_SCALE and not q.dequantize().isfinite().all():
        raise ValueError(f"a value under scale byte {largest_scale} is too large for float32")


def pack(q: MXTensor, compute: str = "auto", backend: str = "auto") -> PackedTensor:
    """Prepare weights [N, K] or [experts, N, K] for the kernels of the device that they are on.

    compute: "exact", "folded", "weight-only", or "auto" for the device's default.
    backend: "triton", "cutlass", "deep_gemm", "marlin", "reference" (plain torch), "auto" for the
    fastest per shape, or "batch-invariant", where a row's result does not depend on the others.
    Raises ValueError if the choice cannot run there, or if a weight is NaN.
    """
    if not isinstance(q, MXTensor):
        raise TypeError(f"pack takes the MXTensor that quantize returns, not {type(q).__name__}")
    if q.data.ndim not in (2, 3) or q.data.numel() == 0:
        raise ValueError(f"weights must be [N, K] or [experts, N, K], not {list(q.shape)}")
    plan = select(device.describe(q.data.device), compute, backend, tuple(q.shape))
    check_finite(q)
    packed = allocate(tuple(q.shape), plan, q.data.device)
    data, scales = q.data.flatten(0, -2), q.scales.flatten(0, -2)
    for part in row_spans(*data.shape):
        rows = MXTensor(data[part].contiguous(), scales[part].contiguous())
        write_rows(packed, part.start, encode_rows(rows, packed))
    if q.data.is_cuda:  # a GEMM starts on its weights before the kernels ahead of it have ended
        torch.cuda.current_stream(q.data.device).synchronize()
    return packed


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
    _check_floats(x, group_size)
    x = x.detach().contiguous()
    rows, groups = x.shape[0], x.shape[1] // group_size
    if column_major_scales:
        scales = torch.empty((groups, rows), dtype=torch.float32, device=x.device).t()
    else:
        scales = torch.empty((rows, groups), dtype=torch.float32, device=x.device)
    if _has_kernel(x):
        return kernels.quantize_groups(x, scales, ue8m0), scales
    values, computed = reference.quantize_groups(x, group_size, ue8m0)
    return values, scales.copy_(computed)
