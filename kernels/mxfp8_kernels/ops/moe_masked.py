"""The experts alone, on tokens that an all-to-all dispatcher has already grouped by expert."""

from functools import partial

from torch import Tensor

from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core.contexts import without_autocast
from mxfp8_kernels.core.operands import Experts, Routing
from mxfp8_kernels.ops.checks import INDEX_DTYPES, checked, checked_rows
from mxfp8_kernels.ops.moe import both_gemms, why_not_in_steps


@without_autocast
def masked_experts(
    x: Tensor, experts: Experts, counts: Tensor, top_k: int, expected: int
) -> Tensor:
    """Each expert on its first `counts[e]` rows of x [experts, capacity, H]. Returns that shape.

    The other rows of x may hold anything, and those of the result do. Neither the router's weights
    nor `experts.scale` are applied. `capacity` tokens were each sent to at most `top_k` experts,
    and `expected`, the likely mean of `counts`, chooses the tiles. The host never reads `counts`,
    so a CUDA graph may be replayed with others.
    """
    w13, w2, dtype = experts.w13, experts.w2, x.dtype
    if reason := why_not_in_steps(experts):
        raise ValueError(f"these experts cannot take the masked layout: {reason}")
    if x.ndim != 3 or len(x) != w13.shape[0] or x.shape[1] == 0:
        raise ValueError(f"x must be [{w13.shape[0]}, capacity, H], not {list(x.shape)}")
    x = checked_rows(x.flatten(0, 1), w13, 3).contiguous().view(x.shape)
    count, capacity, _ = x.shape
    counts = checked("counts", counts, x, (count,), INDEX_DTYPES)
    first, second = BACKENDS[w13.backend], BACKENDS[w2.backend]
    rows, ends = capacity * min(top_k, count), first.grouped.ends_of(counts)
    likely = min(rows, max(1, expected) * count)
    routing = Routing(count, ends, capacity=capacity, expected_rows=likely)
    operand = first.quantizer.masked_operand(ends, rows, x, w13.compute)
    quantize = partial(second.quantizer.masked_operand, ends, rows)
    y = both_gemms(operand, experts, routing, dtype, quantize)
    return y if y.ndim == 3 else second.grouped.to_masked(y, ends, capacity)
