"""Packs FP8, MXFP4, INT4 and 16-bit weights for GEMMs with 16-bit activations."""

import torch
from torch import Tensor

from mxfp8_kernels.backends.registry import plan_for_other_formats
from mxfp8_kernels.core import device
from mxfp8_kernels.core.contexts import never_compiled
from mxfp8_kernels.core.layouts import Rows, elements_per_item, row_spans
from mxfp8_kernels.core.packed import PackedTensor, as_factors, dequantize_rows, write_rows
from mxfp8_kernels.formats import BLOCK, E4M3, E8M0_NAN, FLOAT_DTYPES

# By the type of the data: the format's name, and the types that its scales may have.
_FORMATS = {
    E4M3: ("FP8 E4M3", (torch.uint8, *FLOAT_DTYPES)),
    torch.float8_e5m2: ("FP8 E5M2", (torch.uint8, *FLOAT_DTYPES)),
    torch.uint8: ("MXFP4", (torch.uint8,)),
    torch.int32: ("INT4", FLOAT_DTYPES),
    torch.bfloat16: ("bfloat16", ()),
    torch.float16: ("float16", ()),
}


def _checked_scales(data: Tensor, scales: Tensor | None) -> Tensor:
    name, dtypes = _FORMATS[data.dtype]
    k = data.shape[-1] * elements_per_item(data.dtype)
    if k % BLOCK:
        raise ValueError(f"K must be a multiple of {BLOCK}, but these {name} weights have {k}")
    if not dtypes:
        if scales is not None:
            raise ValueError(f"{name} weights take no scales")
        return data.new_empty((*data.shape[:-1], 0))
    if scales is not None and scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    if scales is None or scales.dtype not in dtypes:
        found = None if scales is None else scales.dtype
        raise ValueError(
            f"{name} weights need scales of {' or '.join(map(str, dtypes))}, not {found}"
        )
    groups = scales.shape[-1] if scales.ndim else 0
    if scales.shape[:-1] != data.shape[:-1] or groups == 0 or k % (groups * BLOCK):
        raise ValueError(
            f"{name} weights with K = {k} need scales of shape {[*data.shape[:-1], 'groups']}, "
            f"in groups of a multiple of {BLOCK}, not {list(scales.shape)}"
        )
    if scales.device != data.device:
        raise ValueError(f"data is on {data.device} but scales are on {scales.device}")
    return scales.detach()


def check_four_bit(rows: Rows) -> None:
    """Raise ValueError if a weight is NaN or overflows float32. Only a scale can cause that."""
    scales = rows.scales
    if scales.dtype == torch.uint8 and scales.max() == E8M0_NAN:
        raise ValueError("a scale is NaN (byte 255): the source held NaN or Inf, or is damaged")
    factors = as_factors(scales).float()
    if not (8 * factors).isfinite().all():
        raise ValueError("a scale is NaN, Inf or too large for float32")


def _check_rows(rows: Rows) -> None:
    if elements_per_item(rows.data.dtype) > 1:
        check_four_bit(rows)
    elif not dequantize_rows(rows).isfinite().all():
        raise ValueError("a weight is NaN, Inf or too large for float32")


@never_compiled
def pack_weight_only(data: Tensor, scales: Tensor | None = None) -> PackedTensor:
    """Prepare weights [N, K] or [experts, N, K] for `linear`, `grouped_gemm` and `fused_moe`.

    The type of `data` says what they are:
      float8_e4m3fn or float8_e5m2 [..., K], with E8M0 bytes or floats for scales;
      uint8 [..., K / 2]: MXFP4, the even column in the low nibble, with E8M0 bytes;
      int32 [..., K / 8]: symmetric INT4 stored as q + 8, low nibble first, with float scales;
      bfloat16 or float16 [..., K], without scales, for activations of that same type.
    `scales` is [..., N, groups]: one per row, or per any multiple of 32 columns. A weight is its
    element times its scale, and that product must be in the range of the activations' type.
    """
    if data.dtype not in _FORMATS:
        known = ", ".join(map(str, _FORMATS))
        raise ValueError(f"weights of {data.dtype} cannot be packed; use {known}")
    if data.ndim not in (2, 3) or data.numel() == 0:
        raise ValueError(f"weights must be [N, K] or [experts, N, K], not {list(data.shape)}")
    data, scales = data.detach(), _checked_scales(data, scales)
    storage = (tensor.new_empty(tensor.shape) for tensor in (data, scales))
    plan = plan_for_other_formats(device.describe(data.device))
    packed = PackedTensor(next(storage), next(storage), *plan)
    data, scales = data.flatten(0, -2), scales.flatten(0, -2)
    for part in row_spans(len(data), packed.shape[-1]):
        rows = Rows(data[part].contiguous(), scales[part])
        _check_rows(rows)
        write_rows(packed, part.start, rows)
    return packed
