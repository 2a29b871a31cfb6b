"""The kernel suites: every result is checked, then timed from a CUDA graph with cold weights."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_evals import timing
from mxfp8_evals.bench.contenders import DENSE, GROUPED, QUANTIZERS, Bind, Contender
from mxfp8_evals.bench.report import Case, Suite
from mxfp8_evals.timing import microseconds, random
from mxfp8_kernels import quantize, reference
from mxfp8_plugin.commands import console

# Qwen3-4B's four projections and a square; Qwen3-30B-A3B's experts; rows to quantize.
_DENSE_SHAPES = ((6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728), (8192, 8192))
_EXPERTS, _TOP_K, _EXPERT_SHAPES = 128, 8, ((1536, 2048), (2048, 768))
_QUANTIZED_WIDTH = 8192
_ROWS = (1, 16, 64, 256, 1024, 8192)
# Against the unquantized result, two E4M3 operands are about 0.04 off.
_PEER_TOLERANCE = 0.07
_MOST_COPIES = 256


class _Problem(NamedTuple):
    case: Case
    weight: Tensor
    inputs: tuple[Tensor, ...]
    # The result in float32: from bfloat16 operands, or with True from the ones that we multiply.
    expected: Callable[[bool], Tensor]
    elements_read: int  # of the weight


@cache
def _ceilings() -> tuple[float, float]:
    """Bytes and FP8 operations a microsecond: of a large copy, and of a large cuBLASLt product."""
    source = random(1 << 28)
    bandwidth = 2 * source.nbytes / microseconds([source.neg])
    a, one = random(8192, 8192).to(torch.float8_e4m3fn), torch.ones((), device=timing.GPU)
    product = partial(
        torch._scaled_mm, a, a.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    return bandwidth, 2 * 8192**3 / microseconds([product])


def _floor(nbytes: int, operations: int = 0) -> float:
    bandwidth, rate = _ceilings()
    return round(max(nbytes / bandwidth, operations / rate), 2)


def _product(x: Tensor, w: Tensor, quantized: bool) -> Tensor:
    if quantized:
        return reference.quantize_rows(x).dequantize() @ quantize(w).dequantize().T
    return x.float() @ w.float().T


def _grouped_product(x: Tensor, w: Tensor, counts: Tensor, quantized: bool) -> Tensor:
    parts = enumerate(x.split(counts.tolist()))
    return torch.cat([_product(part, w[e], quantized) for e, part in parts if len(part)])


def _dense(shapes: Sequence[tuple[int, int]], rows: Sequence[int]) -> Iterator[_Problem]:
    for n, k in shapes:
        w = random(n, k)
        for m in rows:
            x, floor = random(m, k), _floor(n * k + m * k + 2 * m * n, 2 * m * n * k)
            case = Case(f"{n}x{k}", str(m), floor=floor)
            yield _Problem(case, w, (x,), partial(_product, x, w), n * k)


def _grouped(shapes: Sequence[tuple[int, int]], rows: Sequence[int]) -> Iterator[_Problem]:
    for n, k in shapes:
        w = random(_EXPERTS, n, k)
        for tokens in rows:
            ids = timing.skewed_routes(tokens, _EXPERTS, _TOP_K)[1]
            counts, m = ids.flatten().bincount(minlength=_EXPERTS), tokens * _TOP_K
            x, touched = random(m, k), int(counts.count_nonzero()) * n * k
            floor = _floor(touched + m * k + 2 * m * n, 2 * m * n * k)
            case = Case(f"{_EXPERTS}x{n}x{k}", str(tokens), floor=floor)
            expected = partial(_grouped_product, x, w, counts)
            yield _Problem(case, w, (x, counts.cumsum(0).int()), expected, touched)


def _quantizers(rows: Sequence[int]) -> Iterator[_Problem]:
    for m in rows:
        x = random(m, _QUANTIZED_WIDTH)
        case = Case(f"K = {_QUANTIZED_WIDTH}", str(m), floor=_floor(3 * x.numel()))
        yield _Problem(case, x, (), partial(lambda x, _: x.float(), x), x.numel())


def _compile_dense(job: tuple[str, int, int, int]) -> None:
    name, m, n, k = job
    with suppress(Exception):  # it fails again when its turn comes, and is reported then
        DENSE[name].make(random(n, k))(random(m, k))()


def _checked_calls(
    contender: Contender, copies: list[Bind], problem: _Problem
) -> list[Callable[[], object]]:
    """Raises ArithmeticError for a wrong result."""
    while len(copies) < (needed := min(timing.copies_needed(problem.elements_read), _MOST_COPIES)):
        copies.append(contender.make(problem.weight.clone()))
    calls = [bind(*problem.inputs) for bind in copies[:needed]]
    error = timing.worst_row_error(contender.decode(calls[0]()), problem.expected(contender.ours))
    our_tolerance = 5e-3 if problem.weight.shape[-1] <= 16384 else 1e-2
    if not error <= (our_tolerance if contender.ours else _PEER_TOLERANCE):
        raise ArithmeticError(f"its result is off by {error:.2g}")
    return calls


def _measure(
    name: str, contenders: Mapping[str, Contender], problems: list[_Problem], suite: Suite
) -> None:
    copies: dict[str, list[Bind]] = {}
    failed, weight = set(), None
    for problem in console.steps(name, problems):
        if problem.weight is not weight:
            weight, copies = problem.weight, {label: [] for label in contenders}
        calls = {}
        for label, contender in contenders.items():
            try:
                calls[label] = _checked_calls(contender, copies[label], problem)
            except Exception as error:  # a peer may fail in any way, and the rest still count
                if label not in failed:
                    where = f"{problem.case.group}, {problem.case.size} rows"
                    remarks = suite.notes if contender.module else suite.faults
                    remarks.append(f"{label} failed, first at {where}: {str(error)[:300]}")
                failed.add(label)
        problem.case.figures = {label: round(us, 2) for label, us in timing.fairly(calls).items()}
        suite.cases.append(problem.case)


def run(name: str, shapes: Sequence[tuple[int, int]] | None, rows: Sequence[int] | None) -> Suite:
    everyone = {"dense": DENSE, "grouped": GROUPED, "quantizers": QUANTIZERS}[name]
    present = {
        label: contender
        for label, contender in everyone.items()
        if contender.module is None or importlib.util.find_spec(contender.module)
    }
    if timing.gpu_with_fp8().sm != 90:
        present.pop("mxfp8 cutlass", None)
    suite = Suite("microseconds", False, list(present))
    suite.notes += [f"{label} is not available here" for label in everyone if label not in present]
    shapes, rows = shapes or _DENSE_SHAPES, rows or _ROWS
    torch.manual_seed(0)
    if name == "dense":
        slow = [label for label, contender in present.items() if contender.compiles]
        jobs = [(label, m, *shape) for m in rows for label in slow for shape in shapes]
        timing.compile_in_parallel(_compile_dense, jobs)
        problems = _dense(shapes, rows)
    else:
        problems = _grouped(_EXPERT_SHAPES, rows) if name == "grouped" else _quantizers(rows)
    _measure(name, present, list(problems), suite)
    bandwidth, rate = _ceilings()
    suite.notes.append(
        f"The floor is for 8-bit operands, at {bandwidth / 1e6:.2f} TB/s (a copy) "
        f"and {rate / 1e6:.0f} TFLOP/s (cuBLASLt)"
    )
    return suite
