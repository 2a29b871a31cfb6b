"""How much folding changes a weight, with its small blocks counted as much as its large ones.

Folding replaces a row's block scales by one scale, so values far below the row's largest lose bits.

A small weight matters as much as a large one if its input is that much larger, so an error relative
to the matrix's norm can hide the damage. The folding loss is instead the root mean square, over a
matrix's blocks of 32, of each block's own relative error.
"""

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.core.layouts import Folded, Plain
from mxfp8_kernels.core.packed import dequantize_rows
from mxfp8_kernels.formats import NEGLIGIBLE_WEIGHT, MXTensor
from mxfp8_kernels.ops.quantization import has_kernel
from mxfp8_kernels.triton import quantize as kernels

# MXFP8's own relative error is 2.7e-2. Errors add in squares, so a loss of 1e-2 raises it by 7%.
MAX_LOSS = 1e-2

_BY_ROWS = Folded()
_CPU_CHUNK = 1 << 19
_BLOCK_ERROR = 32**0.5 * 2**-17.5 / 0.9
_LARGEST_SQUARED = 2.0**60  # past this, a norm could overflow


def row_errors(q: MXTensor, layout: Plain = _BY_ROWS) -> Tensor:
    """`reference.block_errors` [rows, 2] of folding a finite q [rows, K] into that layout."""
    q = MXTensor(q.data.contiguous(), q.scales.contiguous())
    if layout.row_multiple > 1:
        return reference.block_errors(q.dequantize(), dequantize_rows(reference.fold_blocks(q)))
    if has_kernel(q.data):
        return kernels.folding_errors(q)
    step = max(1, _CPU_CHUNK // q.shape[1])
    parts = map(MXTensor, q.data.split(step), q.scales.split(step))
    return torch.cat([reference.folding_errors(part) for part in parts])


def loss(errors: Tensor) -> float:
    """The worst matrix's folding loss, from `row_errors` as [rows, 2] or [matrices, rows, 2]."""
    squares, blocks = errors.sum(-2, dtype=torch.float64).cpu().unbind(-1)
    return float((squares / blocks.clamp(min=1)).max().sqrt())


def safe_magnitude(norms: Tensor) -> Tensor:
    """A cheap screen: a matrix with no value above the result has a loss within MAX_LOSS.

    `norms` holds, for each block, the norm of a sample of up to four of its values. Folding moves
    no value by more than 2^-17.5 of the largest, and a block's norm is at least its sample's, less
    a tenth for rounding to MXFP8. This does not synchronize with the device.
    """
    # The loss leaves out negligible blocks. A block whose sample is this small may be one.
    unsure = norms < 4 * NEGLIGIBLE_WEIGHT
    lost = unsure.sum()  # assume the worst: each such block counts, and is lost entirely
    allowed = (MAX_LOSS**2 * norms.numel() - (1 + MAX_LOSS**2) * lost).clamp_(min=0)
    spread = torch.linalg.vector_norm(norms.reciprocal().masked_fill_(unsure, 0))
    return allowed.sqrt_().div_(_BLOCK_ERROR * spread).clamp_(max=_LARGEST_SQUARED)


def describe(loss: float) -> str:
    return (
        f"folding would change its blocks by {loss:.1%}, where {MAX_LOSS:.0%} is allowed, because "
        "some of its values are too far above the rest of their rows"
    )
