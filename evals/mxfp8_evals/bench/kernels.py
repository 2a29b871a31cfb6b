"""The kernel suites: every result is checked, then timed from a CUDA graph with cold weights."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial

import torch

from mxfp8_evals.bench import problems
from mxfp8_evals.bench.baselines import DENSE, GROUPED, QUANTIZERS, Bind, Contender
from mxfp8_evals.bench.expert_layers import MASKED, MOE
from mxfp8_evals.bench.other_formats import FORMATS, GROUP_QUANTIZERS, WEIGHT_ONLY
from mxfp8_evals.bench.problems import Problem, Sizes
from mxfp8_evals.bench.report import Suite
from mxfp8_evals.common import timing
from mxfp8_plugin.cli import console

SUITES: dict[str, tuple[Mapping[str, Contender], Callable[[Sizes], Iterator[Problem]]]] = {
    "dense": (DENSE, problems.dense),
    "grouped": (GROUPED, problems.grouped),
    "moe": (MOE, problems.moe),
    "masked": (MASKED, problems.masked),
    "quantizers": (QUANTIZERS, problems.quantizers),
    "groups": (GROUP_QUANTIZERS, problems.quantizers),
    "weight-only": (WEIGHT_ONLY, partial(problems.dense, weight_only=True)),
    "formats": (FORMATS, partial(problems.grouped, weight_only=True)),
}
_MAX_COPIES = 256


def _compile(job: tuple[str, str, Sizes]) -> None:
    suite, label, sizes = job
    contenders, make_problems = SUITES[suite]
    with suppress(Exception):  # the timed run fails in the same way, and reports it
        for problem in make_problems(sizes):
            contenders[label].make(problem.weight)(*problem.inputs)()
    torch.cuda.empty_cache()


def _checked_calls(
    contender: Contender, copies: list[Bind], problem: Problem
) -> list[Callable[[], object]]:
    """The calls to time, one per copy of the weight. Raises ArithmeticError for a wrong result."""
    while len(copies) < (needed := min(timing.copies_needed(problem.elements_read), _MAX_COPIES)):
        copies.append(contender.make(problem.weight.clone()))
    calls = [bind(*problem.inputs) for bind in copies[:needed]]
    error = timing.worst_row_error(
        contender.dequantize(calls[0]()), problem.expected(contender.ours)
    )
    if not error <= (problem.tolerance if contender.ours else problem.baseline_tolerance):
        raise ArithmeticError(f"its result is off by {error:.2g}")
    return calls


def _measure(
    name: str, contenders: Mapping[str, Contender], cases: list[Problem], suite: Suite
) -> None:
    copies: dict[str, list[Bind]] = {}
    failed, weight = set(), None
    for problem in console.steps(name, cases):
        if problem.weight is not weight:
            weight, copies = problem.weight, {label: [] for label in contenders}
        calls, problem = {}, problem._replace(expected=cache(problem.expected))
        for label, contender in contenders.items():
            try:
                calls[label] = _checked_calls(contender, copies[label], problem)
            except Exception as error:  # a baseline may fail in any way; the others are still timed
                if label not in failed:
                    where = f"{problem.case.group}, {problem.case.size} rows"
                    remarks = suite.notes if contender.module else suite.errors
                    remarks.append(f"{label} failed, first at {where}: {str(error)[:300]}")
                failed.add(label)
        problem.case.figures = {label: round(us, 2) for label, us in timing.fairly(calls).items()}
        suite.cases.append(problem.case)


def run(name: str, sizes: Sizes) -> Suite:
    (everyone, make_problems), hopper = SUITES[name], timing.gpu_with_fp8().sm == 90
    present = {
        label: contender
        for label, contender in everyone.items()
        if (contender.module is None or importlib.util.find_spec(contender.module))
        and (hopper or not contender.needs_hopper)
    }
    suite = Suite("microseconds", False, list(present))
    suite.notes += [f"{label} is not available here" for label in everyone if label not in present]
    jobs = [
        (name, label, sizes._replace(rows=[rows], shapes=[shape]))
        for rows in sizes.rows
        for label, contender in present.items()
        if contender.compiles
        for shape in (sizes.shapes if name in ("dense", "weight-only") else sizes.shapes[:1])
    ]
    timing.compile_in_parallel(_compile, jobs)
    torch.manual_seed(0)
    _measure(name, present, list(make_problems(sizes)), suite)
    if any(case.floor for case in suite.cases):
        bandwidth, rate = problems.ceilings()
        suite.notes.append(
            f"The floor is for 8-bit operands, at {bandwidth / 1e6:.2f} TB/s (a copy) "
            f"and {rate / 1e6:.0f} TFLOP/s (cuBLASLt)"
        )
    return suite
