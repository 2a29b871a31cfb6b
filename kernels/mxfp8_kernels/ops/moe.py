"""The MoE layer: route, GEMM, activation, GEMM, combine. CUDA graphs capture it like `linear`."""

from collections.abc import Callable

import torch
from torch import Tensor

from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core.contexts import without_autocast
from mxfp8_kernels.core.operands import Activation, Experts, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import ACTIVATIONS, FLOAT_DTYPES
from mxfp8_kernels.ops.checks import INDEX_DTYPES, checked, checked_rows

_MAX_UNSORTED_PAIRS = 32


def fused_moe(
    x: Tensor,
    w13: PackedTensor,
    w2: PackedTensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    routed_scaling_factor: float = 1.0,
) -> Tensor:
    """A gated MoE layer: per token, the weighted sum of down(act(gate(x)) * up(x)).

    x is [T, H]. w13 is [experts, 2I, H] with the gate's rows first, and w2 is [experts, H, I].
    `topk_weights` (float) and `topk_ids` (int32 or int64) are [T, top_k]; an id outside the
    experts, such as -1, is skipped. `activation` is "silu", "gelu" (the erf form), "gelu_tanh" or
    "relu2". The sum is taken in float32 and multiplied by `routed_scaling_factor`. Returns [T, H]
    in x's type.
    """
    experts = Experts(w13, w2, Activation(activation), float(routed_scaling_factor))
    return moe_forward(x, experts, topk_weights, topk_ids)


@without_autocast
def moe_forward(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, operand: Operand | None = None
) -> Tensor:
    """`fused_moe` with every option. `operand` is x already quantized, if the caller has that."""
    w13, w2, activation = experts.w13, experts.w2, experts.activation
    if torch.compiler.is_compiling():
        with torch.no_grad():  # the operator has no derivative
            compiled: Tensor = _moe_forward_op(
                x, weights, ids, [w13.data, w13.scales, w2.data, w2.scales],
                experts.w13_bias, experts.w2_bias,
                f"{w13.compute} {w13.backend} {w2.compute} {w2.backend} {activation.function}",
                [experts.weights_on_input, *activation[1:3]], [experts.scale, *activation[3:]],
            )  # fmt: skip
        return compiled
    x, weights, ids = checked_arguments(x, experts, weights, ids)
    if x.shape[0] == 0:
        return x.new_empty(x.shape)
    if experts.weights_on_input:  # each token-expert pair becomes a token with one expert
        x = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
        weights, ids, operand = torch.ones_like(weights), ids.view(-1, 1), None
    return _mix(x, experts, weights, ids, operand)


def _mix(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, operand: Operand | None
) -> Tensor:
    w13, w2, count = experts.w13, experts.w2, experts.w13.shape[0]
    backend13, backend2 = BACKENDS[w13.backend], BACKENDS[w2.backend]
    if backend2.moe is not None:
        y = backend2.moe.run(x, experts, weights.view(ids.shape), ids)
        return y if len(y) == len(weights) else y.unflatten(0, weights.shape).sum(1)
    first, second = backend13.grouped, backend2.grouped
    sorts, gemv = worth_sorting(ids, count), first.gemv if first is second else None
    if not sorts and gemv and gemv.takes_experts(x, experts, weights):
        return gemv.experts(x, experts, weights, ids)
    operand = operand or backend13.quantizer.operand(x, w13.compute)
    routing = Routing(count, ids=ids)
    if sorts or not (first.takes_unsorted and second.takes_unsorted):
        routing = first.route(ids, count, x.dtype)
    y = both_gemms(operand, experts, routing, x.dtype, backend2.quantizer.operand)
    return second.combine(y, routing, weights, experts.scale)


def both_gemms(
    x: Operand,
    experts: Experts,
    routing: Routing,
    dtype: torch.dtype,
    quantize: Callable[[Tensor, str, Activation | None], Operand],
) -> Tensor:
    """Each routed row's result. `quantize` makes the second operand, like `Quantizer.operand`."""
    w13, w2, activation = experts[:3]
    first, second = BACKENDS[w13.backend].grouped, BACKENDS[w2.backend].grouped
    fused = activation if first.fuses_activation and activation.fits_epilogue else None
    gathers = routing.tokens is not None or routing.ids is not None
    up = Projection(w13, experts.w13_bias, "first" if gathers else "alone", fused)
    inner = quantize(first.gemm(x, up, routing, dtype), w2.compute, None if fused else activation)
    return second.gemm(inner, Projection(w2, experts.w2_bias, "second"), routing, dtype)


def worth_sorting(ids: Tensor, experts: int) -> bool:
    """Sorting costs a launch, but without it each token-expert pair reads its expert's weights."""
    pairs = ids.numel()
    return pairs > _MAX_UNSORTED_PAIRS or (len(ids) > 1 and 8 * pairs > experts)


def why_not_in_steps(experts: Experts) -> str | None:
    """Why these experts cannot run as separate GEMMs with the router's weights applied last."""
    if BACKENDS[experts.w2.backend].moe is not None:
        return f"backend {experts.w2.backend} runs both GEMMs in one call, unlike triton"
    return "the router's weights multiply the experts' input" if experts.weights_on_input else None


def checked_arguments(
    x: Tensor, experts: Experts, weights: Tensor, ids: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """x, the weights and the ids as kernels read them. Raises ValueError or TypeError."""
    if x.ndim != 2 or ids.ndim != 2 or ids.shape[1] == 0:
        raise ValueError(
            f"x must be [T, H] and topk_ids [T, top_k], not {list(x.shape)} and {list(ids.shape)}"
        )
    x = checked_rows(x, experts.w13, 3)
    _check_experts(experts)
    choices = (x.shape[0], ids.shape[1])
    ids = checked("topk_ids", ids, x, choices, INDEX_DTYPES)
    return x, checked("topk_weights", weights, x, choices, FLOAT_DTYPES), ids


def _check_experts(experts: Experts) -> None:
    w13, w2, activation = experts[:3]
    if activation.function not in ACTIVATIONS:
        raise ValueError(
            f"unknown activation {activation.function!r}; use {', '.join(ACTIVATIONS)}"
        )
    if not isinstance(w2, PackedTensor):
        raise TypeError(f"w2 must come from pack(), not be a {type(w2).__name__}")
    (count, rows, hidden), parts = w13.shape, 2 if activation.gated else 1
    if w2.shape != (count, hidden, rows // parts) or rows % parts:
        raise ValueError(
            f"w13 must be [experts, {'2I' if activation.gated else 'I'}, H] and w2 "
            f"[experts, H, I], not {list(w13.shape)} and {list(w2.shape)}"
        )
    if w2.data.device != w13.data.device:
        raise ValueError(f"w13 is on {w13.data.device}, but w2 is on {w2.data.device}")


# torch.compile sees the whole layer as one opaque operator, whose arguments must be plain values.
@torch.library.custom_op("mxfp8::fused_moe", mutates_args=())
def _moe_forward_op(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    stacks: list[Tensor],
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    words: str,
    switches: list[bool],
    numbers: list[float],
) -> Tensor:
    names = words.split(" ", 4)
    w13, w2 = (PackedTensor(stacks[i], stacks[i + 1], names[i], names[i + 1]) for i in (0, 2))
    activation = Activation(names[4], switches[1], switches[2], *numbers[1:])
    experts = Experts(w13, w2, activation, numbers[0], switches[0], w13_bias, w2_bias)
    return moe_forward(x, experts, weights, ids)


_moe_forward_op.register_fake(lambda x, *_: x.new_empty(x.shape))
