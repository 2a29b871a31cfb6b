"""The MoE layer with LoRA, whose own kernels add to the result of each GEMM."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.backends.registry import BACKENDS, plan_for_other_formats
from mxfp8_kernels.core import device
from mxfp8_kernels.core.contexts import without_autocast
from mxfp8_kernels.core.operands import Experts, Projection
from mxfp8_kernels.ops.moe import checked_arguments, why_not_in_steps


class Adapters(NamedTuple):
    """Each takes a projection's input and a buffer [T, top_k, N], and adds its delta to the buffer.

    Token-expert pairs are in the order of the ids. A skipped pair's rows may hold anything.
    """

    gate_up: Callable[[Tensor, Tensor], None]  # its input is x [T, H]
    down: Callable[[Tensor, Tensor], None]  # takes [T * top_k, I], and applies the router's weights


@without_autocast
def moe_forward_with_lora(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, adapters: Adapters
) -> Tensor:
    """`moe_forward`, with the activation taken out of the first GEMM's epilogue."""
    if reason := why_not_in_steps(experts):
        raise ValueError(f"these experts cannot take LoRA: {reason}")
    x, weights, ids = checked_arguments(x, experts, weights, ids)
    if len(x) == 0:
        return x.new_empty(x.shape)
    w13, w2, dtype = experts.w13, experts.w2, x.dtype
    first, second = BACKENDS[w13.backend], BACKENDS[w2.backend]
    routing = first.grouped.route(ids, w13.shape[0], dtype)
    assert routing.rows is not None
    operand = first.quantizer.operand(x, w13.compute)
    up = Projection(w13, experts.w13_bias, "first")
    gate_up = first.grouped.gemm(operand, up, routing, dtype)[routing.rows]
    adapters.gate_up(x, gate_up)

    plain = plan_for_other_formats(device.describe(x.device))  # which leaves activations unrounded
    activate = BACKENDS[plain.backend].quantizer.operand
    activated = activate(gate_up.flatten(0, 1), plain.compute, experts.activation).values.to(dtype)
    by_expert = activated.new_empty((len(activated) + 1, activated.shape[1]))
    by_expert[routing.rows.flatten()] = activated  # skipped pairs go to row -1, which is spare
    operand = second.quantizer.operand(by_expert[:-1], w2.compute)
    y = second.grouped.gemm(operand, Projection(w2, experts.w2_bias, "second"), routing, dtype)
    out = second.grouped.combine(y, routing, weights, experts.scale)

    deltas = x.new_zeros((*ids.shape, x.shape[1]))
    adapters.down(activated, deltas)
    return out.add_(deltas.sum(1, dtype=torch.float32), alpha=experts.scale)
