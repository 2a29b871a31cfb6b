"""The problems of the kernel suites: inputs, expected results, and roofline times ("floors")."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp8_evals.bench.expert_layers import expert_stacks
from mxfp8_evals.bench.other_formats import common_weights
from mxfp8_evals.bench.report import Case
from mxfp8_evals.common import timing
from mxfp8_evals.common.models import Experts
from mxfp8_evals.common.timing import microseconds, random
from mxfp8_kernels import quantize, reference
from mxfp8_kernels.core.operands import SWIGLU

_QUANTIZED_WIDTH = 8192
# Quantizing both operands to E4M3 already causes a relative error of about 0.04.
BASELINE_TOLERANCE = 0.07
_THREE_GEMMS = BASELINE_TOLERANCE * 3**0.5  # the errors of gate, up and down are independent


class Sizes(NamedTuple):
    shapes: Sequence[tuple[int, int]]  # of dense weights
    experts: Experts
    skew: float
    rows: Sequence[int]


class Problem(NamedTuple):
    case: Case
    weight: Tensor
    inputs: tuple[Any, ...]
    # Gives the float32 result: from the bfloat16 operands, or with True from the quantized ones.
    expected: Callable[[bool], Tensor]
    elements_read: int  # of the weight
    tolerance: float  # for our own kernels
    baseline_tolerance: float = BASELINE_TOLERANCE


@cache
def ceilings() -> tuple[float, float]:
    """The measured roofline: the bytes of a copy, and the FLOPs of a cuBLASLt FP8 GEMM.

    Both are per microsecond, on large tensors.
    """
    source = random(1 << 28)
    bandwidth = 2 * source.nbytes / microseconds([source.neg])
    a, one = random(8192, 8192).to(torch.float8_e4m3fn), torch.ones((), device=timing.GPU)
    gemm = partial(
        torch._scaled_mm, a, a.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    return bandwidth, 2 * 8192**3 / microseconds([gemm])


def _floor(nbytes: int, operations: int = 0) -> float:
    bandwidth, rate = ceilings()
    return round(max(nbytes / bandwidth, operations / rate), 2)


def _matmul(x: Tensor, w: Tensor, quantized: bool) -> Tensor:
    if quantized:
        return reference.quantize_rows(x).dequantize() @ quantize(w).dequantize().T
    return x.float() @ w.float().T


def _grouped_matmul(x: Tensor, w: Tensor, counts: Tensor, quantized: bool) -> Tensor:
    parts = enumerate(x.split(counts.tolist()))
    return torch.cat([_matmul(part, w[e], quantized) for e, part in parts if len(part)])


def _gemm_tolerance(k: int) -> float:
    return 5e-3 if k <= 16384 else 1e-2


def _moe_forward(x: Tensor, w: Tensor, weights: Tensor, ids: Tensor, quantized: bool) -> Tensor:
    out, (w13, w2) = torch.zeros_like(x, dtype=torch.float32), expert_stacks(w)
    for expert in ids.unique().tolist():
        token, choice = (ids == expert).nonzero(as_tuple=True)
        inner = reference.activate(_matmul(x[token], w13[expert], quantized), SWIGLU).to(x.dtype)
        out[token] += _matmul(inner, w2[expert], quantized) * weights[token, choice, None]
    return out


def _weights(weight_only: bool, *shape: int) -> Tensor:
    return common_weights(*shape, where=timing.GPU) if weight_only else random(*shape)


def _unrounded(expected: Callable[[bool], Tensor], quantized: bool) -> Tensor:
    return expected(False)


def _gemm_problem(
    weight_only: bool,
    case: Case,
    w: Tensor,
    inputs: tuple[Tensor, ...],
    expected: Callable[[bool], Tensor],
    touched: int,
) -> Problem:
    (m, k), n = inputs[0].shape, w.shape[-2]
    if weight_only:  # no floor is set, because each weight format would have its own
        expected = partial(_unrounded, expected)
    else:
        case.floor = _floor(touched + m * k + 2 * m * n, 2 * m * n * k)
    return Problem(case, w, inputs, expected, touched, _gemm_tolerance(k))


def dense(sizes: Sizes, weight_only: bool = False) -> Iterator[Problem]:
    for n, k in sizes.shapes:
        w = _weights(weight_only, n, k)
        for m in sizes.rows:
            x, case = random(m, k), Case(f"{n}x{k}", str(m))
            yield _gemm_problem(weight_only, case, w, (x,), partial(_matmul, x, w), n * k)


def grouped(sizes: Sizes, weight_only: bool = False) -> Iterator[Problem]:
    experts, top_k, hidden, inner = sizes.experts
    for n, k in ((2 * inner, hidden), (hidden, inner)):
        w = _weights(weight_only, experts, n, k)
        for tokens in sizes.rows:
            ids = timing.skewed_routes(tokens, experts, top_k, sizes.skew)[1]
            counts, m = ids.flatten().bincount(minlength=experts), tokens * top_k
            x, touched = random(m, k), int(counts.count_nonzero()) * n * k
            case = Case(f"{experts}x{n}x{k}", str(tokens))
            inputs, expected = (x, counts.cumsum(0).int()), partial(_grouped_matmul, x, w, counts)
            yield _gemm_problem(weight_only, case, w, inputs, expected, touched)


def moe(sizes: Sizes) -> Iterator[Problem]:
    experts, top_k, hidden, inner = sizes.experts
    w = random(experts, 3 * inner, hidden).mul_(hidden**-0.5)
    for tokens in sizes.rows:
        x, choices = (
            random(tokens, hidden),
            timing.skewed_routes(tokens, experts, top_k, sizes.skew),
        )
        touched = len(choices[1].unique()) * w[0].numel()
        floor = _floor(touched + 2 * x.nbytes, 2 * tokens * top_k * w[0].numel())
        case = Case(f"top {top_k} of {experts}x{hidden}x{inner}", str(tokens), floor=floor)
        # The tolerance is loose, because a rounding difference after the first GEMM can change how
        # the second GEMM's input is quantized.
        expected = partial(_moe_forward, x, w, *choices)
        yield Problem(case, w, (x, *choices), expected, touched, BASELINE_TOLERANCE, _THREE_GEMMS)


def masked(sizes: Sizes) -> Iterator[Problem]:
    """The rows that a rank receives for its own experts, which weighs none of them."""
    _, top_k, hidden, inner = sizes.experts
    for problem in moe(sizes._replace(experts=sizes.experts._replace(top_k=1))):
        x, ones, ids = problem.inputs
        inputs = x, ones, ids.sort(0).values
        problem.case.group = f"{len(problem.weight)}x{hidden}x{inner}"
        expected = partial(_moe_forward, x, problem.weight, *inputs[1:])
        yield problem._replace(inputs=(*inputs, top_k), expected=expected)


def quantizers(sizes: Sizes) -> Iterator[Problem]:
    for m in sizes.rows:
        x = random(m, _QUANTIZED_WIDTH)
        case = Case(f"K = {_QUANTIZED_WIDTH}", str(m), floor=_floor(3 * x.numel()))
        yield Problem(
            case, x, (), partial(lambda x, _: x.float(), x), x.numel(), BASELINE_TOLERANCE
        )
