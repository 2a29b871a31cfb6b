"""Find the fastest tiles for a model's layers on this GPU, and write tables for MXFP8_TILES."""

import argparse
from collections.abc import Sequence
from dataclasses import astuple, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from mxfp8_evals.common import models, timing
from mxfp8_evals.tune import fit, layer_search, tile_search
from mxfp8_evals.tune.tile_search import ROWS
from mxfp8_kernels.backends.cutlass import has_cuda_kernels
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.formats import LONGEST_NORMALIZED_ROW
from mxfp8_kernels.tiles import selection, tables
from mxfp8_plugin.cli import console

_CUDA_KERNELS = {"cuda", "layer", "weight-only"}


class _Job(NamedTuple):
    op: str
    shapes: tuple[tuple[int, int], ...]  # a single shape, or all four if `op` is "layer"
    experts: models.Experts | None = None

    def is_servable(self) -> bool:
        rows = 16 if self.op in _CUDA_KERNELS else 1
        columns = 64 if self.op == "weight-only" else 32
        return all(n % rows == 0 and k % columns == 0 for n, k in self.shapes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"folder, hub id, {' or '.join(models.CONFIGS)}")
    add("--out", type=Path, required=True, help="the tables' folder; their other shapes are kept")
    add("--tp", type=console.positive, default=1, help="as the server's")
    add("--ep", type=console.positive, default=1, help="as the server's")
    add("--shape", type=console.weight_shape, action="append", default=[], help="one more, as NxK")
    add("--rows", type=console.positive, nargs="+", help="token counts for the dense layers")
    add(
        "--kernels",
        nargs="+",
        choices=list(ROWS),
        help="cuda: the CUDA GEMM; layer: the same in a whole fused layer; weight-only: the "
        "same in that mode; dense and grouped: Triton's (default: those that auto uses)",
    )
    add(
        "--fit",
        action="store_true",
        help="write no tables, but fit the cost model that serves shapes without one (Hopper)",
    )


def _jobs(args: argparse.Namespace) -> list[_Job]:
    shapes = list(args.shape)
    jobs: list[_Job] = []
    for model in args.models:
        dense, experts = models.layer_shapes(model, args.tp, args.ep)
        shapes += dense
        if experts is not None:
            hidden, inner = experts.hidden, experts.intermediate
            jobs += (_Job("grouped", (s,), experts) for s in ((2 * inner, hidden), (hidden, inner)))
        elif dense[0][1] <= LONGEST_NORMALIZED_ROW:
            jobs.append(_Job("layer", tuple(dense)))
    # Single GEMMs are tuned first, because a layer's search starts from their results.
    singles = [_Job(op, (shape,)) for op in ("cuda", "weight-only", "dense") for shape in shapes]
    return list(dict.fromkeys(filter(_Job.is_servable, singles + jobs)))


def _search(job: _Job, row_counts: list[int]) -> list[Sequence[tile_search.Search]]:
    """The search results for each of the job's shapes, in order of token count."""
    if job.op == "layer":
        return list(zip(*layer_search.search_layer(job.shapes, row_counts), strict=True))
    if job.experts is not None:
        return [list(tile_search.search_grouped(job.experts, *job.shapes[0]))]
    return [list(tile_search.search_dense(job.op, *job.shapes[0], row_counts))]


def _row_counts(job: _Job, args: argparse.Namespace) -> list[int]:
    return sorted(set(args.rows)) if args.rows and job.experts is None else list(ROWS[job.op])


def _has_cuda_gemm(gpu: Device) -> bool:
    return gpu.sm == 90 and has_cuda_kernels(torch.bfloat16)


def _tuned_with(gpu: Device) -> dict[str, str]:
    return {"device": gpu.name, "torch": torch.__version__, "triton": triton.__version__}


def _run_fit(args: argparse.Namespace) -> dict[str, Any]:
    if args.models or args.shape or args.rows or args.kernels or args.tp * args.ep > 1:
        raise ValueError(
            "--fit times its own shapes, and takes no model, --tp, --ep, --shape, --rows or "
            "--kernels"
        )
    gpu = timing.gpu_with_fp8()
    if not _has_cuda_gemm(gpu):
        raise ValueError("--fit needs a Hopper GPU and nvcc")
    args.out.mkdir(parents=True, exist_ok=True)
    selection.use_tables(None)
    torch.manual_seed(0)
    return fit.run(gpu, args.out, _tuned_with(gpu))


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.fit:
        return _run_fit(args)
    jobs = _jobs(args)
    if not jobs:
        raise ValueError("nothing to tune: name a model, or a layer with --shape")
    gpu = timing.gpu_with_fp8()
    has_cuda = _has_cuda_gemm(gpu)
    kernels = args.kernels or (["cuda", "layer"] if has_cuda else ["dense", "grouped"])
    if _CUDA_KERNELS & {*kernels} and not has_cuda:
        raise ValueError("--kernels cuda, layer and weight-only need a Hopper GPU and nvcc")
    jobs = [job for job in jobs if job.op in kernels]
    if not jobs:
        raise ValueError(f"no layer is served by --kernels {' '.join(kernels)}")
    args.out.mkdir(parents=True, exist_ok=True)
    paths = {job.op: args.out / tables.file_name(gpu.sm, job.op) for job in jobs}
    content = {op: tables.read(path) if path.exists() else {} for op, path in paths.items()}
    tuned_with = _tuned_with(gpu)
    selection.use_tables(None)
    torch.manual_seed(0)
    compiled = {
        (tile, job.shapes[0][1], job.experts)
        for job in jobs
        if job.op in ("dense", "grouped")
        for rows in _row_counts(job, args)
        for tile in tile_search.triton_candidates(job.op, rows, job.shapes[0][1])
    }
    timing.compile_in_parallel(tile_search.compile_triton, list(compiled))
    cases: list[dict[str, Any]] = []
    for job in console.steps("tuning", jobs):
        if job.op == "layer" and "cuda" in paths:
            selection.use_tables(args.out)
        for (n, k), found in zip(job.shapes, _search(job, _row_counts(job, args)), strict=True):
            content[job.op][f"{n}x{k}"] = [search.entry for search in found]
            cases += ({"kernel": job.op, "n": n, "k": k, **_describe(search)} for search in found)
        # Written after each job, so that an interrupted run keeps what it finished.
        tables.write(paths[job.op], content[job.op], tuned_with)
    return {"device": gpu.name, "tables": [str(path) for path in paths.values()], "cases": cases}


def _describe(search: tile_search.Search) -> dict[str, Any]:
    return {
        **search.entry._asdict(),
        "us": round(search.microseconds, 2),
        "us_before": round(search.before, 2),
        "tried": [
            [*(astuple(tile) if is_dataclass(tile) else tile), round(us, 2)]  # type: ignore[arg-type]
            for tile, us in search.times.items()
        ],
    }


def render(result: dict[str, Any]) -> str:
    if "cost_model" in result:
        return fit.render(result)

    def row(case: dict[str, Any]) -> list[object]:
        tile = "library" if case["library_is_faster"] else " ".join(map(str, case["tile"]))
        shape = f"{case['n']}x{case['k']}"
        return [case["kernel"], shape, case["rows"], case["us_before"], case["us"], tile]

    rows = map(row, result["cases"])
    table = console.table(["kernel", "NxK", "rows", "us before", "us now", "tile"], rows)
    folder = console.printable(str(Path(result["tables"][0]).parent))
    return f"{table}\nTuned on {result['device']}. Serve with MXFP8_TILES={folder}"
