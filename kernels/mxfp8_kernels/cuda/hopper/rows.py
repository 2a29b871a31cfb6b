"""Quantizes activations to E4M3 with one scale per row on Hopper, with csrc/rows.cu."""

import torch
from torch import Tensor

from mxfp8_kernels.core.operands import Norm, Operand
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.library import load
from mxfp8_kernels.cuda.loading import current_stream
from mxfp8_kernels.formats import E4M3

LONGEST_ROW = 65536

_pack = abi.ROWS.pack


def can_read(x: Tensor, norm: Norm | None = None) -> bool:
    """Whether the tensors are aligned for 16-byte accesses, and a row fits a CTA's registers."""
    addresses = x.data_ptr() | 2 * x.stride(0)
    if norm is not None:
        addresses |= norm.weight.data_ptr()
        addresses |= 0 if norm.residual is None else norm.residual.data_ptr()
        addresses |= 0 if norm.out is None else norm.out.data_ptr()
    return addresses % 16 == 0 and x.shape[1] <= LONGEST_ROW


def quantize_rows(x: Tensor, norm: Norm | None = None) -> Operand:
    """Quantizes x [M, K], or with `norm` its RMSNorm, to E4M3 with a power-of-two scale per row.

    x is 16-bit and passes `can_read`, with unit stride along K, and M > 0. The norm's tensors are
    contiguous and of x's type. The norm's output is rounded to that type before it is quantized,
    as an unfused norm's would be. The scales are float32 [M]. Safe under CUDA graph capture.
    """
    (rows, k), where = x.shape, x.device
    values = torch.empty((rows, k), dtype=E4M3, device=where)
    scales = torch.empty(rows, dtype=torch.float32, device=where)
    residual, weight, out, epsilon, offset = 0, 0, 0, 0.0, 0.0
    if norm is not None:
        residual = 0 if norm.residual is None else norm.residual.data_ptr()
        out = 0 if norm.out is None else norm.out.data_ptr()
        weight, epsilon, offset = norm.weight.data_ptr(), norm.epsilon, norm.offset
    call = _pack(
        x.data_ptr(), residual, weight, out, values.data_ptr(), scales.data_ptr(),
        current_stream(where.index), x.stride(0), rows, k, where.index, epsilon, offset,
    )  # fmt: skip
    if error := load(x.dtype, False).rows(call):
        raise RuntimeError(f"quantizing {rows} rows of {k}: {error.decode()}")
    return Operand(values, scales)
