"""How much folding changes a weight, with its small blocks counted as much as its large ones.

A small weight matters as much as a large one if its input is that much larger, so an error relative
to the matrix's norm can hide the damage. The folding loss is instead the root mean square, over a
matrix's blocks of 32, of each block's own relative error.
"""

import torch
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.formats import NEGLIGIBLE_WEIGHT, MXTensor, decode_rows
from mxfp8_kernels.layouts import Plain, layout_of
from mxfp8_kernels.quantization import has_kernel
from mxfp8_kernels.triton import quantize as kernels

# Rounding to MXFP8 costs 2.7e-2. Independent errors add in squares, so this much adds 7% to that.
MAX_LOSS = 1e-2

_BY_ROWS = layout_of("folded", "auto")
_CPU_CHUNK = 1 << 19
_LARGEST_SQUARED = 2.0**60  # past this, a norm could overflow


def row_errors(q: MXTensor, layout: Plain = _BY_ROWS) -> Tensor:
    """For finite q [rows, K], what `reference.block_errors` gives for folding into that layout."""
    q = MXTensor(q.data.contiguous(), q.scales.contiguous())
    if layout.row_multiple > 1:
        return reference.block_errors(q.dequantize(), decode_rows(reference.fold_blocks(q)))
    if has_kernel(q.data):
        return kernels.folding_errors(q)
    step = max(1, _CPU_CHUNK // q.shape[1])
    parts = map(MXTensor, q.data.split(step), q.scales.split(step))
    return torch.cat([reference.folding_errors(part) for part in parts])


def loss(errors: Tensor) -> float:
    """Of the worst matrix, from `row_errors` as [rows, 2] or [matrices, rows, 2]."""
    squares, blocks = errors.sum(-2, dtype=torch.float64).cpu().unbind(-1)
    return float((squares / blocks.clamp(min=1)).max().sqrt())


def is_surely_small(sample: Tensor, largest: float) -> bool:
    """Whether a matrix is within MAX_LOSS, by a few values of each block, [..., blocks, count].

    `largest` is no less than any of its values. Folding moves none by more than 2^-17.5 of that,
    and a block's norm is at least its sample's, with a tenth off for rounding to MXFP8.
    """
    norms = torch.linalg.vector_norm(sample, dim=-1, dtype=torch.float32)
    errors = (32**0.5 * 2**-17.5 / 0.9 * largest / norms).clamp_(max=1.0).square_()
    # The loss is a mean over the blocks that count, which are at least those of this size.
    counted = norms >= sample.shape[-1] * NEGLIGIBLE_WEIGHT
    return largest < _LARGEST_SQUARED and bool(errors.sum() <= MAX_LOSS**2 * counted.sum())


def describe(loss: float) -> str:
    return (
        f"folding would change its blocks by {loss:.1%}, where {MAX_LOSS:.0%} is allowed, because "
        "some of its values are too far above the rest of their rows"
    )
