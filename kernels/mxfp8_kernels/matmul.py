"""Products with packed weights: the checks, and the steps that all backends share.

On the GPU backends none of these waits for the device, so all can be captured in a CUDA graph
after one eager call of the same shapes, and repeats are bit-identical. There are no gradients.
"""

import torch
from torch import Tensor

from mxfp8_kernels.backends.selection import BACKENDS
from mxfp8_kernels.formats import ACTIVATIONS, FLOAT_DTYPES, Operand, PackedTensor

_INDEX_DTYPES = (torch.int32, torch.int64)


def _rows(x: Tensor, weight: PackedTensor, weight_dims: int) -> Tensor:
    """Check x against the weight, and view it as [rows, K] with unit stride along K."""
    if not isinstance(weight, PackedTensor):
        raise TypeError(f"weights must come from pack(), not be a {type(weight).__name__}")
    data = weight.data
    if data.ndim != weight_dims:
        wanted = "[N, K]" if weight_dims == 2 else "[experts, N, K]"
        raise ValueError(f"the weights must be {wanted}, not {list(data.shape)}")
    if x.ndim == 0 or x.shape[-1] != data.shape[-1]:
        raise ValueError(f"x is {list(x.shape)}, but the weights have K = {data.shape[-1]}")
    if x.device != data.device:
        raise ValueError(f"x is on {x.device}, but the weights are on {data.device}")
    dtypes = FLOAT_DTYPES if weight.backend == "reference" else FLOAT_DTYPES[:2]
    if x.dtype not in dtypes:
        raise ValueError(f"x is {x.dtype}, but backend {weight.backend} takes {dtypes}")
    if x.requires_grad:
        x = x.detach()
    if x.ndim != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def _argument(
    name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != x.device:
        raise ValueError(
            f"{name} must be {list(shape)} of {' or '.join(map(str, dtypes))} on {x.device}, "
            f"not {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return tensor.detach().contiguous()


def linear(x: Tensor, packed: PackedTensor, bias: Tensor | None = None) -> Tensor:
    """x [..., K] @ packed [N, K].T + bias [N], in x's type.

    x is bfloat16 or float16 (float32 too with the reference backend), and is quantized as the
    weights' compute mode says. Inf or NaN in a row of x shows in that row of the result alone.
    """
    if torch.compiler.is_compiling():
        compiled: Tensor = _linear_op(
            x, packed.data, packed.scales, packed.compute, packed.backend, bias
        )
        return compiled
    rows = _rows(x, packed, 2)
    n = packed.data.shape[0]
    if bias is not None:
        bias = _argument("bias", bias, x, (n,), FLOAT_DTYPES).to(x.dtype)
    if rows.shape[0] == 0:
        return x.new_empty((*x.shape[:-1], n))
    backend = BACKENDS[packed.backend]
    y = backend.product(backend.operand(rows, packed.compute), packed, bias, x.dtype)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], n)


def grouped_gemm(x: Tensor, packed: PackedTensor, rows_per_expert: Tensor) -> Tensor:
    """x [M, K], sorted by expert, times packed [experts, N, K]: [M, N] in x's type.

    `rows_per_expert` is int32 or int64 [experts] on x's device. Rows past its sum give zeros.
    Counts that are negative or sum to more than M raise ValueError on the CPU. On a GPU, where
    looking would mean waiting, they make the whole result NaN.
    """
    if x.ndim != 2:
        raise ValueError(f"x must be [M, K], not {list(x.shape)}")
    x = _rows(x, packed, 3)
    m, (experts, n, _) = x.shape[0], packed.shape
    counts = _argument("rows_per_expert", rows_per_expert, x, (experts,), _INDEX_DTYPES)
    ends = counts.cumsum(0)
    invalid = (counts.min() < 0) | (ends[-1] > m)
    if x.is_cpu and invalid:
        raise ValueError(f"rows_per_expert {counts.tolist()} does not fit {m} rows")
    if m == 0:
        return x.new_empty((0, n))
    ends = ends.masked_fill_(invalid, 0).int()
    y = BACKENDS[packed.backend].grouped(x, packed, ends).to(x.dtype)
    unused = torch.arange(m, device=x.device) >= ends[-1]
    return y.masked_fill_(unused[:, None], 0.0).masked_fill_(invalid, torch.nan)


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
    """A gated mixture of experts: per token, the weighted sum of down(act(gate(x)) * up(x)).

    x is [T, H]. w13 is [experts, 2I, H] with the gate's rows first, and w2 is [experts, H, I].
    `topk_weights` (float) and `topk_ids` (int32 or int64) are [T, top_k]; an id outside the
    experts, such as -1, is skipped. `activation` is "silu" or "gelu" (the erf form). The sum is
    taken in float32 and multiplied by `routed_scaling_factor`. Returns [T, H] in x's type.
    """
    if torch.compiler.is_compiling():
        compiled: Tensor = _moe_op(
            x, [w13.data, w13.scales, w2.data, w2.scales],
            f"{w13.compute} {w13.backend} {w2.compute} {w2.backend}",
            topk_weights, topk_ids, activation, routed_scaling_factor,
        )  # fmt: skip
        return compiled
    return mixture(x, w13, w2, topk_weights, topk_ids, activation, routed_scaling_factor)


def mixture(
    x: Tensor,
    w13: PackedTensor,
    w2: PackedTensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    routed_scaling_factor: float,
    operand: Operand | None = None,
) -> Tensor:
    """`fused_moe`, for a caller that may have x quantized already."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; use {' or '.join(ACTIVATIONS)}")
    if x.ndim != 2 or topk_ids.ndim != 2 or topk_ids.shape[1] == 0:
        raise ValueError(
            f"x must be [T, H] and topk_ids [T, top_k], not {list(x.shape)} "
            f"and {list(topk_ids.shape)}"
        )
    x = _rows(x, w13, 3)
    _check_expert_pair(w13, w2)
    choices = (x.shape[0], topk_ids.shape[1])
    topk_ids = _argument("topk_ids", topk_ids, x, choices, _INDEX_DTYPES)
    topk_weights = _argument("topk_weights", topk_weights, x, choices, FLOAT_DTYPES)
    if x.shape[0] == 0:
        return x.new_empty(x.shape)
    first, second = BACKENDS[w13.backend], BACKENDS[w2.backend]
    routing = first.route(topk_ids, w13.shape[0])
    gate_up = first.grouped(x, w13, routing.ends, gather=routing.tokens, operand=operand)
    y = second.grouped(gate_up, w2, routing.ends, activation=activation)
    return second.combine(y, routing.rows, topk_weights, float(routed_scaling_factor), x.dtype)


def _check_expert_pair(w13: PackedTensor, w2: PackedTensor) -> None:
    if not isinstance(w2, PackedTensor):
        raise TypeError(f"w2 must come from pack(), not be a {type(w2).__name__}")
    experts, gate_up, hidden = w13.shape
    if w2.shape != (experts, hidden, gate_up // 2) or gate_up % 2:
        raise ValueError(
            f"w13 must be [experts, 2I, H] and w2 [experts, H, I], not {list(w13.shape)} "
            f"and {list(w2.shape)}"
        )
    if w2.data.device != w13.data.device:
        raise ValueError(f"w13 is on {w13.data.device}, but w2 is on {w2.data.device}")


# To torch.compile each product is one opaque operator.
@torch.library.custom_op("mxfp8::linear", mutates_args=())
def _linear_op(
    x: Tensor, data: Tensor, scales: Tensor, compute: str, backend: str, bias: Tensor | None
) -> Tensor:
    return linear(x, PackedTensor(data, scales, compute, backend), bias)


@torch.library.custom_op("mxfp8::fused_moe", mutates_args=())
def _moe_op(
    x: Tensor,
    weights: list[Tensor],
    plans: str,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    routed_scaling_factor: float,
) -> Tensor:
    names = plans.split()
    w13, w2 = (PackedTensor(weights[i], weights[i + 1], names[i], names[i + 1]) for i in (0, 2))
    return mixture(x, w13, w2, topk_weights, topk_ids, activation, routed_scaling_factor)


_linear_op.register_fake(lambda x, data, *_: x.new_empty((*x.shape[:-1], data.shape[0])))
_moe_op.register_fake(lambda x, *_: x.new_empty(x.shape))
