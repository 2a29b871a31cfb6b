"""Converts MXFP8 weights to the form that a backend reads."""

import logging
from collections.abc import Iterator

import torch

from mxfp8_kernels import reference
from mxfp8_kernels.backends.registry import Plan, select, unfolded
from mxfp8_kernels.core import device
from mxfp8_kernels.core.contexts import never_compiled
from mxfp8_kernels.core.layouts import Rows, elements_per_item, layout_of, row_spans
from mxfp8_kernels.core.packed import MXFP8, PackedTensor, WeightFormat, layout_for, write_rows
from mxfp8_kernels.formats import E4M3_NAN, E8M0_NAN, MXTensor
from mxfp8_kernels.ops import folding
from mxfp8_kernels.ops.quantization import fold

logger = logging.getLogger(__name__)

_LARGEST_SAFE_SCALE = 246  # under any larger scale byte, an element of 448 overflows float32


def encode_rows(q: MXTensor, weight: PackedTensor) -> Rows:
    """Finite q [rows, K] as `write_rows` takes it, folded if the weight is. It may alias q."""
    if weight.compute != "folded":
        return Rows(q.data, q.scales)
    if layout_for(weight).row_multiple > 1:
        return reference.fold_blocks(q)
    folded = fold(q)
    return Rows(folded.data, folded.scales[:, None])


def allocate(
    shape: tuple[int, ...], plan: Plan, where: torch.device, weight_format: WeightFormat = MXFP8
) -> PackedTensor:
    """Zero weights, for `write_rows`. A format other than MXFP8 needs `plan_for_other_formats`."""
    *rows, k = shape
    items = (*rows, k // elements_per_item(weight_format.items))
    if weight_format == MXFP8:
        scales = layout_of(*plan).new_scales(shape, where)
    else:
        scales = torch.zeros(
            (*rows, k // weight_format.group), dtype=weight_format.scales, device=where
        )
    return PackedTensor(torch.zeros(items, dtype=weight_format.items, device=where), scales, *plan)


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


@never_compiled
def pack(q: MXTensor, compute: str = "auto", backend: str = "auto") -> PackedTensor:
    """Prepare weights [N, K] or [experts, N, K] for the kernels of the device that they are on.

    compute: "exact", "folded", "weight-only", or "auto" for the device's default.
    backend: "triton", "cutlass", "deep_gemm", "marlin", "reference" (plain torch), "auto" for the
    fastest per shape, or "batch-invariant", where a row's result does not depend on the others.
    Weights that folding would damage are packed for "exact" instead, with a warning in the log.
    Raises ValueError if the choice cannot run there, or if a weight is NaN.
    """
    if not isinstance(q, MXTensor):
        raise TypeError(f"pack takes the MXTensor that quantize returns, not {type(q).__name__}")
    if q.data.ndim not in (2, 3) or q.data.numel() == 0:
        raise ValueError(f"weights must be [N, K] or [experts, N, K], not {list(q.shape)}")
    gpu, shape = device.describe(q.data.device), tuple(q.shape)
    plan = select(gpu, compute, backend, shape)
    check_finite(q)
    if plan.compute == "folded" and (loss := folding_loss(q, plan)) > folding.MAX_LOSS:
        logger.warning("mxfp8 packs a weight for exact compute: %s", folding.describe(loss))
        plan = unfolded(gpu, plan, shape)
    return pack_for(q, plan)


def _spans(q: MXTensor) -> Iterator[tuple[int, MXTensor]]:
    """q in chunks of rows, each with the index of its first row."""
    data, scales = q.data.flatten(0, -2), q.scales.flatten(0, -2)
    for span in row_spans(*data.shape):
        yield span.start, MXTensor(data[span].contiguous(), scales[span].contiguous())


def folding_loss(q: MXTensor, plan: Plan) -> float:
    """The loss under a folded plan of finite q [N, K], or of q [experts, N, K]'s worst expert."""
    errors = torch.cat([folding.row_errors(rows, layout_of(*plan)) for _, rows in _spans(q)])
    return folding.loss(errors.unflatten(0, (-1, q.shape[-2])))


def pack_for(q: MXTensor, plan: Plan) -> PackedTensor:
    """`pack` without its checks."""
    packed = allocate(tuple(q.shape), plan, q.data.device)
    for first, rows in _spans(q):
        write_rows(packed, first, encode_rows(rows, packed))
    if q.data.is_cuda:  # under PDL a GEMM reads its weights before earlier kernels have ended
        torch.cuda.current_stream(q.data.device).synchronize()
    return packed
