"""Quantizes activations to E4M3 with one scale per row on Hopper, with csrc/rows.cu."""

import torch
from torch import Tensor

from mxfp8_kernels.core.operands import Norm, Operand
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.library import load
from mxfp8_kernels.cuda.loading import address, current_stream
from mxfp8_kernels.formats import E4M3

LONGEST_ROW = 65536

_pack = abi.ROWS.pack


def can_read(x: Tensor, norm: Norm | None = None) -> bool:
    """Whether the tensors are aligned for 16-byte accesses, and a row fits a CTA's registers."""
    addresses = x.data_ptr() | 2 * x.stride(0)
    if norm is not None:
        addresses |= norm.weight.data_ptr() | address(norm.residual) | address(norm.out)
    return addresses % 16 == 0 and x.shape[1] <= LONGEST_ROW


def quantize_rows(x: Tensor, norm: Norm | None = None) -> Operand:
    """Quantizes x [M, K], or with `norm` its RMSNorm, to E4M3 with a power-of-two scale per row.

    x is 16-bit and passes `can_read`, with unit stride along K, and M > 0. The norm's tensors are
    contiguous and of x's type. The norm's output is rounded to that type before it is quantized,
    as an unfused norm's would be. The scales are float32 [M]. Safe under CUDA graph capture.
    """
    values = torch.empty(x.shape, dtype=E4M3, device=x.device)
    operand = Operand(values, torch.empty(len(x), dtype=torch.float32, device=x.device))
    _launch(x, norm, operand)
    return operand


def normalize_rows(x: Tensor, norm: Norm) -> Tensor:
    """`quantize_rows` without the quantizing, from the library for weight-only compute."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _launch(x, norm._replace(out=out), None)
    return out


def _launch(x: Tensor, norm: Norm | None, operand: Operand | None) -> None:
    (rows, k), where = x.shape, x.device
    weight, epsilon, residual, out, offset = norm or (None, 0.0, None, None, 0.0)
    values, scales = operand or (None, None)
    call = _pack(
        x.data_ptr(), address(residual), address(weight), address(out), address(values),
        address(scales), current_stream(where.index), x.stride(0), rows, k, where.index,
        epsilon, offset,
    )  # fmt: skip
    if error := load(x.dtype, operand is None).rows(call):
        raise RuntimeError(f"quantizing {rows} rows of {k}: {error.decode()}")
