"""Time every candidate tile on this GPU, and write the tables that configs/mxfp8_configs ships.

python -m mxfp8_evals.tune_tiles OUT_DIR
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from mxfp8_evals.timing import copies_needed, microseconds
from mxfp8_kernels import PackedTensor, device, pack, quantize
from mxfp8_kernels.backends.fastest import cublas_linear
from mxfp8_kernels.backends.selection import BACKENDS
from mxfp8_kernels.formats import Routing
from mxfp8_kernels.triton.activations import prepare
from mxfp8_kernels.triton.dense import dense_gemm
from mxfp8_kernels.triton.grouped import grouped_gemm
from mxfp8_kernels.tuning import TABLE_FORMAT, Tile

# [N, K] of Qwen3-4B's four projections, and of Qwen3-30B-A3B's attention and experts.
DENSE_SHAPES = [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728), (5120, 2048), (2048, 4096)]
DENSE_ROWS = [8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192]
EXPERTS, TOP_K, GATE_UP, DOWN = 128, 8, (1536, 2048), (2048, 768)
GROUPED_TOKENS = [2, 32, 64, 128, 256, 512, 1024, 2048, 8192]
GPU = torch.device("cuda", 0)


def candidates(op: str, rows: int) -> Iterator[Tile]:
    """Tiles worth timing for this many rows (per expert, if grouped)."""
    most = rows if op == "dense" else 4 * rows  # a skewed router gives some experts more
    depths = (3, 4, 6, 8) if op == "dense" else (2, 3, 4, 6)
    tiles = [
        Tile(m, n, k, 4, stages, True)
        for m, n, k, stages in product((16, 32, 64), (64, 128), (128, 256), depths)
        if m <= max(16, most) and rows <= 8 * m
    ]
    wide = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8)]
    tiles += [
        Tile(m, n, k, warps, stages, False)
        for (m, n, warps), k, stages in product([*wide, (256, 128, 8)], (128, 256), (3, 4, 5))
        if m <= most and rows <= 64 * m
    ]
    limit = device.describe(GPU).shared_memory - 2048
    return (tile for tile in tiles if tile.shared_memory <= limit)


def run_dense(x: Tensor, weight: PackedTensor, tile: Tile | None) -> Tensor:
    """A whole layer's work, with `tile`, or with the library's kernel for None."""
    if tile is None:
        return cublas_linear(x, weight, None)
    return dense_gemm(prepare(x, "folded"), weight, None, x.dtype, tile)


def run_grouped(x: Tensor, routing: Routing, weight: PackedTensor, tile: Tile | None) -> Tensor:
    first = x.shape[1] == weight.shape[2]
    gather, activation = (routing.tokens, None) if first else (None, "silu")
    if tile is None:
        return BACKENDS["cutlass"].grouped(x, weight, routing.ends, gather, activation)
    operand = prepare(x, "folded", activation=activation)
    return grouped_gemm(operand, weight, routing.ends, gather, x.dtype, tile)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=GPU)


def _skewed_routing(tokens: int) -> Routing:
    logits = _random(tokens, EXPERTS) + 0.3 * _random(EXPERTS)
    return BACKENDS["triton"].route(logits.topk(TOP_K).indices, EXPERTS)


def _compile(job: tuple[str, Tile]) -> None:
    """Fill Triton's disk cache. The kernels specialize on K only where it is long."""
    op, tile = job
    if op == "dense":
        for k in {k for _, k in DENSE_SHAPES}:
            run_dense(_random(16, k), pack(quantize(_random(256, k))), tile)
    else:
        weight, routing = pack(quantize(_random(EXPERTS, 256, 512))), _skewed_routing(2)
        run_grouped(_random(2, 512), routing, weight, tile)
        run_grouped(_random(2 * TOP_K, 1024), routing, weight, tile)


def _fastest(
    op: str, rows: int, k: int, calls: list[Callable[[Tile | None], Tensor]]
) -> dict[str, Any]:
    want = calls[0](None).float()
    times = {}
    for tile in candidates(op, rows):
        if k % tile.block_k:
            continue
        if not (calls[0](tile) - want).norm() <= 1e-2 * want.norm():
            raise RuntimeError(f"{op} {tile} disagrees with the library at {rows} rows, K = {k}")
        times[tile] = microseconds([partial(call, tile) for call in calls])
    library = microseconds([partial(call, None) for call in calls])
    best = sorted(times, key=times.__getitem__)
    ranking = "  ".join(f"{astuple(tile)} {times[tile]:.1f}" for tile in best[:6])
    print(f"{op} {want.shape[1]}x{k} rows {rows}: library {library:.1f}  {ranking}", flush=True)
    return {"rows": rows, "tile": astuple(best[0]), "library_is_faster": library < times[best[0]]}


def tune_dense(n: int, k: int) -> Iterator[dict[str, Any]]:
    weights = [pack(quantize(_random(n, k))) for _ in range(copies_needed(n * k))]
    for rows in DENSE_ROWS:
        x = _random(rows, k)
        yield _fastest("dense", rows, k, [partial(run_dense, x, w) for w in weights])


def tune_grouped(n: int, k: int) -> Iterator[dict[str, Any]]:
    copies = copies_needed(TOP_K * n * k)
    weights = [pack(quantize(_random(EXPERTS, n, k))) for _ in range(copies)]
    for tokens in GROUPED_TOKENS:
        x = _random(tokens, k) if (n, k) == GATE_UP else _random(tokens * TOP_K, 2 * k)
        routing, used = _skewed_routing(tokens), weights if tokens < 16 else weights[:3]
        calls = [partial(run_grouped, x, routing, w) for w in used]
        yield _fastest("grouped", tokens * TOP_K // EXPERTS, k, [*calls])


def _write(path: Path, shapes: dict[str, list[dict[str, Any]]]) -> None:
    """One entry a line, so that a retuned table makes a readable diff."""
    tuned_with = {
        "device": device.describe(GPU).name,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    blocks = [
        f'    "{shape}": [\n' + ",\n".join(f"      {json.dumps(e)}" for e in entries) + "\n    ]"
        for shape, entries in shapes.items()
    ]
    head = f'{{\n  "format": {TABLE_FORMAT},\n  "tuned_with": {json.dumps(tuned_with)},\n'
    path.write_text(head + '  "shapes": {\n' + ",\n".join(blocks) + "\n  }\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write the tables to")
    out = parser.parse_args().out
    if not torch.cuda.is_available() or device.describe(GPU).sm != 90:
        parser.error("tuning needs a Hopper GPU")
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    sizes = [("dense", rows) for rows in DENSE_ROWS]
    sizes += [("grouped", tokens * TOP_K // EXPERTS) for tokens in GROUPED_TOKENS]
    jobs = {(op, tile) for op, rows in sizes for tile in candidates(op, rows)}
    print(f"compiling {len(jobs)} tiles", flush=True)
    with multiprocessing.get_context("spawn").Pool(min(12, os.cpu_count() or 1)) as pool:
        pool.map(_compile, jobs, chunksize=1)
    _write(out / "sm90_dense.json", {f"{n}x{k}": list(tune_dense(n, k)) for n, k in DENSE_SHAPES})
    grouped = {f"{n}x{k}": list(tune_grouped(n, k)) for n, k in (GATE_UP, DOWN)}
    _write(out / "sm90_grouped.json", grouped)


if __name__ == "__main__":
    main()
